//! The compiled table, and every decision that a request meets on its way through it.
//!
//! In order: [`Chain::select`] picks a route, [`Route::draw_leg`] a split, and a [`Balancer`] an instance of the
//! split's
//! first target that has one. At the callee, [`Access::admit`] decides. Time and randomness are arguments.
//!
//! A route from Gateway API has a [`Rule`] in place of splits, which leads on to the chain of one of its backends.

mod access;
mod attempts;
mod balance;
mod capture;
mod cors;
mod edge;
mod edits;
mod hash;
mod health;
mod index;
mod limit;
mod matcher;
mod normalize;
mod outlier;
mod retry;
mod route;
mod rule;
mod table;
mod target;

pub use access::{Access, Action, Decision, Intention, Permission};
pub use attempts::{AttemptContext, Attempts, RetryDecision};
pub use balance::{Balancer, Balancing, Candidate};
pub use capture::{Capture, CaptureAction, Destination, is_private};
pub use cors::Cors;
pub use edge::{Edge, Hostname, VirtualHost};
pub use edits::{EditContext, HeaderEdits, InvalidEdit, Template};
pub use hash::{GeneratedCookie, HashPolicy, HashSource, RequestHash, hash_request};
pub use health::{Connectivity, Ejection, EndpointState, Health, HealthRegistry, Status};
pub use limit::{ConcurrencyLimit, ConcurrencyPermit, Rate, RateRule, TokenBucket};
pub use matcher::{Condition, Matcher, Miss, PathMatch, Subject, Test};
pub use normalize::{EscapedSlashes, Normalization, Normalized, Underscores, normal_spelling};
pub use outlier::{AttemptTiming, Outcome, SLOW_CONNECT};
pub use retry::{MAX_RETRIES_IN_FLIGHT, RetryOn, RetryPolicy, back_off};
pub use route::{Chain, InjectedFault, Mirror, Route, Share, Timeouts, WeightedTarget};
pub use rule::{Answer, Backend, Filter, ListenerInfo, NewPath, Redirect, Rule};
pub use table::{Listener, LocalService, Role, Table, TlsPolicy};
pub use target::{Check, Endpoint, EndpointKey, Excluded, Limits, Probe, Protocol, Target, TargetSpec};
