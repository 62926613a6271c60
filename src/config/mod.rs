//! From configuration to a routing table: `read` parses it, `compile` checks it and builds the table, and `explain`
//! says what that table does with a request.

pub mod compile;
pub(crate) mod explain;
pub mod read;
