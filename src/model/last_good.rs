//! The rule for routing configuration that becomes invalid. Access has a stricter one, in `compile::access`.

/// The version that is in force: the newest if it is valid, else the last one that was.
///
/// `None` if there never was a valid one. An entry that is deleted has no newest version, and nothing stays of it.
pub(crate) fn in_force<T>(newest: T, is_valid: bool, last_good: Option<T>) -> Option<T> {
    if is_valid { Some(newest) } else { last_good }
}
