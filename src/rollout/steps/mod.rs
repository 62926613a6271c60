//! Progressive releases, decided without I/O or a clock.
//!
//! `lower` turns Argo's Rollout into a [`Plan`]. `begin` makes a [`State`] of it, and `machine` moves that along, with
//! the verdicts of `analysis`. `traffic` says what the config entries must hold in any state, so whoever finds a
//! state can bring the entries in line with it.

mod analysis;
mod begin;
mod condition;
mod lower;
mod machine;
mod moment;
mod plan;
mod routes;
mod state;
mod traffic;

pub use analysis::{Measurement, Metric, Query, Range, Record, Verdict};
pub use begin::{Beginning, Found, begin};
pub use condition::{Condition, Data};
pub use lower::{Overrides, is_name, lower};
pub use machine::{Arrival, Ticket};
pub use moment::Moment;
pub use plan::{Course, Plan, Sides, Step};
pub use routes::{Action, ManagedRoute};
pub use state::{Lease, Phase, Release, Revision, State};
pub use traffic::Traffic;
