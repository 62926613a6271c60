//! One worker's memory of the JWTs whose signatures it has verified. A check costs more than the rest of a request.

use std::sync::Arc;

use foldhash::HashMap;

use crate::routing::{KeySet, SignedToken};

/// The most bytes of tokens that are kept. Their parsed claims take a few times as much.
const MAX_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct TokenCache {
    tokens: HashMap<Box<[u8]>, CachedToken>,
    bytes: usize,
}

#[derive(Clone)]
pub struct CachedToken {
    pub token: Arc<SignedToken>,
    /// The version of the key set that verified it. Any other version must verify it again.
    pub keys: Arc<KeySet>,
}

impl TokenCache {
    pub fn get(&self, text: &[u8]) -> Option<&CachedToken> {
        self.tokens.get(text)
    }

    /// A full cache evicts about an eighth of its tokens. Eviction is random, so that a working set larger than the
    /// cache still gets some hits.
    pub fn insert(&mut self, text: &[u8], verified: CachedToken) {
        while self.bytes + text.len() > MAX_BYTES && !self.tokens.is_empty() {
            let dropped = self.tokens.extract_if(|_, _| fastrand::u8(..8) == 0);
            self.bytes -= dropped.map(|(text, _)| text.len()).sum::<usize>();
        }
        if self.tokens.insert(text.into(), verified).is_none() {
            self.bytes += text.len();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn twice_as_many_tokens_as_fit_stay_within_the_limit_and_get_some_hits() {
        fastrand::seed(1);
        let token = Arc::new(SignedToken { claims: serde_json::Value::Null, payload: Box::default() });
        let verified = CachedToken { token, keys: Arc::new(KeySet::parse(br#"{"keys": []}"#).unwrap()) };
        let texts = Vec::from_iter((0..2 * MAX_BYTES / 1024).map(|number| format!("{number:1024}")));
        let mut cache = TokenCache::default();
        let mut hits = 0;
        for text in [&texts, &texts].into_iter().flatten().map(String::as_bytes) {
            match cache.get(text) {
                Some(_) => hits += 1,
                None => cache.insert(text, verified.clone()),
            }
            assert!(cache.bytes <= MAX_BYTES);
        }
        assert_eq!(cache.bytes, cache.tokens.len() * 1024);
        assert!(hits > texts.len() / 10, "{hits}");
    }
}
