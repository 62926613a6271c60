//! Puts a compiled table in force, and reports what was refused.

use std::sync::Arc;

use crate::compile::Compiled;
use crate::live::Live;
use crate::model::Diagnostic;

pub struct Publisher {
    live: Arc<Live>,
    /// Sorted, as the compiler gives them.
    logged: Vec<Diagnostic>,
}

impl Publisher {
    pub fn new(live: Arc<Live>) -> Self {
        Self { live, logged: Vec::new() }
    }

    pub fn publish(&mut self, compiled: Compiled) {
        let problems: Vec<String> = compiled.errors().map(Diagnostic::to_string).collect();
        for problem in &problems {
            tracing::error!("refused, and what was last good stays in force: {problem}");
        }
        let is_new = |warning: &&Diagnostic| !warning.is_error() && self.logged.binary_search(warning).is_err();
        for warning in compiled.diagnostics.iter().filter(is_new) {
            tracing::warn!("{warning}");
        }
        self.logged = compiled.diagnostics;
        let current = self.live.table.get();
        if let Some(table) = compiled.table.filter(|table| current.is_none_or(|old| !Arc::ptr_eq(&old, table))) {
            tracing::info!("configuration {} is in force", table.version);
            self.live.table.publish(table);
        }
        match self.live.problems.get() {
            Some(old) if *old == problems => return,
            Some(_) if problems.is_empty() => tracing::info!("the configuration is valid again"),
            _ => {}
        }
        self.live.problems.publish(problems);
    }
}
