//! Applies a Gateway API rule: runs its filters, picks a backend, and then selects a route in that backend's chain.

use std::sync::Arc;

use super::Exchange;
use crate::message::{Fields, Head, ProxyError, Reason};
use crate::routing::{Answer, Route, Rule};

/// The rule and the backend whose filters every response to this request must pass.
pub(super) type ResponseFilters = (Arc<Rule>, Option<usize>);

impl Exchange<'_> {
    /// Returns the route to forward the request on, or the response that a filter gives instead.
    pub(super) fn follow<'r>(
        &mut self,
        request: &mut Head,
        rule: &'r Arc<Rule>,
    ) -> Result<Result<&'r Route, Answer>, ProxyError> {
        let backend = rule.draw_backend(self.downstream.worker.random());
        if rule.edits_responses(backend) {
            self.response_filters = Some((rule.clone(), backend));
        }
        Ok(match rule.admit(backend, request)? {
            Ok(chain) => Ok(chain.select(request).ok_or(Reason::NoRoute)?.1),
            Err(answer) => Err(answer),
        })
    }

    pub(super) async fn answer_for_filter(&mut self, request: &Head, mut answer: Answer) -> Result<(), ProxyError> {
        self.filter_response(request, &mut answer.fields);
        self.answer(answer.status, answer.fields, String::new()).await;
        Ok(())
    }

    pub(super) fn filter_response(&self, request: &Head, response: &mut Fields) {
        if let Some((rule, backend)) = &self.response_filters {
            rule.edit_response(*backend, request, response);
        }
    }
}
