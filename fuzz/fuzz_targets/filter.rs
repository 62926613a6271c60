//! No filter makes the parser panic, and negating one that parses reverses its result.
#![no_main]

use pointsman::model::Instance;
use pointsman::model::filter::Filter;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut instance = Instance::default();
    instance.service.tags.push("a".into());
    instance.service.meta.insert("a".into(), "1".into());
    instance.checks.push(Default::default());
    if let (Ok(filter), Ok(negated)) = (Filter::parse(text), Filter::parse(&format!("not ({text})"))) {
        assert_ne!(filter.matches(&instance), negated.matches(&instance));
    }
});
