//! `pointsman demo`.
