//! The last-known-good rule for invalid routing configuration. Authorization has a stricter rule, in `compile::access`.

/// The version that is in force: the newest if it is valid, else the last one that was.
///
/// `None` if no version was ever valid. The rule does not cover deletion: a deleted entry keeps no version.
pub(crate) fn in_force<T>(newest: T, is_valid: bool, last_good: Option<T>) -> Option<T> {
    if is_valid { Some(newest) } else { last_good }
}
