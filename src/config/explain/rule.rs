//! What a Gateway API rule does with the request, backend by backend.

use super::question::EntryPoint;
use super::{ExplainContext, TakenBackend, TakenRule, describe};
use crate::routing::{Answer, Rule};

impl ExplainContext<'_> {
    pub(super) fn rule(&self, rule: &Rule) -> TakenRule {
        let backends = rule.backends.iter().enumerate().map(|(position, backend)| TakenBackend {
            name: backend.name.clone(),
            chance: describe::share(rule, backend),
            actions: describe::filters(&backend.filters),
            ..self.outcome(rule, Some(position))
        });
        TakenRule {
            name: rule.name.clone(),
            answer: rule.draw_backend(0).is_none().then(|| self.outcome(rule, None).answer).flatten(),
            backends: backends.collect(),
        }
    }

    fn outcome(&self, rule: &Rule, backend: Option<usize>) -> TakenBackend {
        let mut request = self.request.clone();
        let (answer, onward) = match rule.admit(backend, &mut request) {
            Ok(Ok(chain)) => {
                (None, Some(ExplainContext { request: &request, entrance: EntryPoint::Chain(chain), ..*self }.answer()))
            }
            Ok(Err(Answer { status, fields })) => {
                let location = fields.values("location").map(|to| format!(" to {}", describe::text(to)));
                (Some(format!("{status}{}", location.collect::<String>())), None)
            }
            Err(fault) => (Some(format!("{} {fault}", fault.status)), None),
        };
        TakenBackend { answer, onward, ..TakenBackend::default() }
    }
}
