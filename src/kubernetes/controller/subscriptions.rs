//! Which proxy holds which document. Each is rendered once, however many hold it, and only while somebody does.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serde_json::value::RawValue;
use tokio::sync::Notify;

use super::Name;
use super::render::{RenderContext, Rendered};
use super::state::{Dependencies, Dependency};
use crate::discovery::feed::{Refused, Topic, Update};
use crate::model::Kind;
use crate::model::identity::ServiceName;

pub type SubscriberId = u64;

/// A topic, and the pod that it is about if it differs from pod to pod.
type CacheKey = (Topic, Option<Name>);

#[derive(Default)]
pub struct SubscriptionCache {
    pages: HashMap<CacheKey, CachedResource>,
    readers: HashMap<SubscriberId, Subscriber>,
    /// Counts up with each change to a page.
    revision: u64,
    last_reader: SubscriberId,
}

struct CachedResource {
    rendered: Rendered,
    revision: u64,
    readers: HashSet<SubscriberId>,
}

struct Subscriber {
    pod: Name,
    wake: Arc<Notify>,
    /// The revision of each page as it was last sent.
    held: HashMap<CacheKey, u64>,
    /// The hub's revision when the last update was made, and when the last that is in force was.
    sent: u64,
    applied: u64,
    refused: Vec<Refused>,
}

impl SubscriptionCache {
    pub(crate) fn readers_in(&self, pod: &Name) -> usize {
        self.readers.values().filter(|reader| reader.pod == *pod).count()
    }

    pub(crate) fn is_held(&self, topic: &Topic) -> bool {
        self.pages.contains_key(&(topic.clone(), None))
    }

    /// `wake` is raised when there may be an update to collect.
    pub fn join(&mut self, pod: Name, wake: Arc<Notify>) -> SubscriberId {
        self.last_reader += 1;
        let (sent, applied) = (self.revision, self.revision);
        self.readers.insert(
            self.last_reader,
            Subscriber { pod, wake, held: HashMap::default(), sent, applied, refused: Vec::new() },
        );
        self.last_reader
    }

    pub fn leave(&mut self, id: SubscriberId) {
        for subject in self.readers.remove(&id).into_iter().flat_map(|reader| reader.held.into_keys()) {
            self.release(&subject, id);
        }
    }

    pub(crate) fn refresh(&mut self, changed: &Dependencies, render_context: &RenderContext) {
        let stale = self.pages.iter_mut().filter(|(_, page)| page.rendered.facts.iter().any(|it| changed.contains(it)));
        for ((topic, pod), page) in stale {
            let old = std::mem::replace(&mut page.rendered, render_context.render(topic, pod.as_ref()));
            if old.json.get() != page.rendered.json.get() {
                self.revision += 1;
                page.revision = self.revision;
                page.readers.iter().filter_map(|id| self.readers.get(id)).for_each(|reader| reader.wake.notify_one());
            }
        }
    }

    /// What the reader lacks of the topics that it wants and of all that they imply.
    pub fn collect(
        &mut self,
        id: SubscriberId,
        wanted: &[Topic],
        render_context: &RenderContext,
    ) -> Update<Arc<RawValue>> {
        let mut update = Update { certificates: None, changed: Vec::new(), dropped: Vec::new(), takes_refusals: true };
        let Some(reader) = self.readers.get_mut(&id) else { return update };
        let (mut before, mut open) = (std::mem::take(&mut reader.held), [wanted, &[Topic::Own]].concat());
        while let Some(topic) = open.pop() {
            // A proxy cannot name the pod: it gets its own.
            let subject = (topic.clone(), RenderContext::is_personal(&topic).then(|| reader.pod.clone()));
            if reader.held.contains_key(&subject) {
                continue;
            }
            let page = self.pages.entry(subject.clone()).or_insert_with_key(|(topic, pod)| CachedResource {
                rendered: render_context.render(topic, pod.as_ref()),
                revision: 0,
                readers: HashSet::default(),
            });
            page.readers.insert(id);
            open.extend_from_slice(&page.rendered.implies);
            if before.remove(&subject) != Some(page.revision) {
                update.changed.push((topic, page.rendered.json.clone()));
            }
            reader.held.insert(subject, page.revision);
        }
        reader.sent = self.revision;
        for subject in before.into_keys() {
            self.release(&subject, id);
            update.dropped.push(subject.0);
        }
        update
    }

    pub(crate) fn acknowledge(&mut self, id: SubscriberId) {
        self.readers.entry(id).and_modify(|reader| reader.applied = reader.sent);
    }

    pub(crate) fn set_refused(&mut self, id: SubscriberId, refused: Vec<Refused>) {
        self.readers.entry(id).and_modify(|reader| reader.refused = refused);
    }

    /// What proxies have refused, each with its pod.
    pub fn refusals(&self) -> impl Iterator<Item = (&Name, &Refused)> {
        self.readers.values().flat_map(|reader| reader.refused.iter().map(|refused| (&reader.pod, refused)))
    }

    /// The entries in the pages that some proxy has yet to put in force.
    pub(crate) fn lagging(&self) -> HashSet<(Kind, &ServiceName)> {
        let lags = |page: &&CachedResource| {
            page.readers.iter().filter_map(|id| self.readers.get(id)).any(|reader| reader.applied < page.revision)
        };
        let facts = self.pages.values().filter(lags).flat_map(|page| &page.rendered.facts);
        facts
            .filter_map(|fact| if let Dependency::Entry(kind, name) = fact { Some((*kind, name)) } else { None })
            .collect()
    }

    fn release(&mut self, subject: &CacheKey, id: SubscriberId) {
        if self.pages.get_mut(subject).is_some_and(|page| page.readers.remove(&id) && page.readers.is_empty()) {
            self.pages.remove(subject);
        }
    }
}
