//! Keeps the body of a request for as long as it may have to be sent again.

use crate::message::Part;

/// More than a link takes before the callee has reached its application, so whatever is refused unseen can be resent.
/// A larger body streams through and only loses its retries and mirrors.
const MAX_BYTES: usize = 1 << 20;

/// Gets the whole body, or `None` if that was too large to keep.
pub type OnComplete = Box<dyn FnOnce(Option<&[Part]>)>;

#[derive(Default)]
pub struct Replay {
    parts: Vec<Part>,
    bytes: usize,
    is_lost: bool,
    is_answered: bool,
    pub on_complete: Option<OnComplete>,
}

impl Replay {
    pub fn record(&mut self, part: &Part) {
        self.bytes += part.size();
        if self.bytes > MAX_BYTES {
            self.forget();
        }
        if !self.is_lost {
            self.parts.push(part.clone());
        }
        if let Some(on_complete) = self.on_complete.take_if(|_| part.is_last()) {
            on_complete((!self.is_lost).then_some(&self.parts));
            if self.is_answered {
                self.forget();
            }
        }
    }

    pub fn response_began(&mut self) {
        self.is_answered = true;
        if self.on_complete.is_none() {
            self.forget();
        }
    }

    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    pub fn is_intact(&self) -> bool {
        !self.is_lost
    }

    fn forget(&mut self) {
        (self.parts, self.bytes, self.is_lost) = (Vec::new(), 0, true);
    }
}
