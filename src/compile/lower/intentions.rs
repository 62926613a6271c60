//! ServiceIntentions.

use super::{Lower, Report, count_set, is_foreign, matching};
use crate::identity::{DEFAULT_NAMESPACE, ServiceName};
use crate::model::{self, Entry, IntentionSource, JwtRequirement, ServiceIntentions, WILDCARD, is_unset, or};
use crate::routing::{Action, Intention, Permission};

const ACTIONS: [(&str, Action); 2] = [("allow", Action::Allow), ("deny", Action::Deny)];

pub struct Rules {
    /// Most specific first.
    pub intentions: Vec<Intention>,
    pub needs_jwt: bool,
}

impl Lower for ServiceIntentions {
    type Output = Rules;

    fn lower(&self, entry: &Entry, report: &mut Report) -> Rules {
        report.require(!self.sources.is_empty(), "sources", "at least one source is needed");
        check_wildcards("destination.name", &entry.name, report);
        check_jwt(&self.jwt, report);
        let mut seen = foldhash::HashSet::default();
        let intentions = report.each("sources", &self.sources, |source, report| {
            let home = if &*entry.name.namespace == WILDCARD { DEFAULT_NAMESPACE } else { &entry.name.namespace };
            let caller = ServiceName::new(or(&source.namespace, home), &source.name);
            let identity = (caller.clone(), &source.peer, or(&source.partition, "default"), &source.sameness_group);
            report.require(seen.insert(identity), "name", "this source is listed twice");
            let own = intention(source, &caller, &entry.name, report);
            let elsewhere = own.as_ref().filter(|_| source.namespace.is_empty()).and_then(denials_elsewhere);
            own.into_iter().chain(elsewhere)
        });
        let mut intentions: Vec<_> = intentions.into_iter().flatten().collect();
        // A bare `*` that denies comes level with `*` in the namespace `*`, and must not lose by its place in the list.
        intentions.sort_by_key(|it| {
            let can_allow = it.action != Some(Action::Deny) && !it.only_denies;
            (it.source_name.is_none(), it.source_namespace.is_none(), can_allow)
        });
        let permissions = self.sources.iter().flat_map(|source| &source.permissions);
        let needs_jwt = permissions.map(|permission| &permission.jwt).chain([&self.jwt]).any(|jwt| !is_unset(jwt));
        Rules { intentions, needs_jwt }
    }
}

/// `None` if the source is one that never calls us.
fn intention(
    source: &IntentionSource,
    caller: &ServiceName,
    callee: &ServiceName,
    report: &mut Report,
) -> Option<Intention> {
    let IntentionSource { peer, partition, sameness_group, .. } = source;
    report.require(!source.name.is_empty(), "name", "the name is missing");
    check_wildcards("name", caller, report);
    let is_single = count_set(&[peer, partition, sameness_group]) <= 1;
    report.require(is_single, "", "set only one of peer, partition and samenessGroup");
    let has_wildcard = [peer, partition, sameness_group].iter().any(|place| place.contains('*'));
    report.require(!has_wildcard, "", "peer, partition and samenessGroup take no wildcard");
    report.require(source.description.len() <= 512, "description", "it is longer than the limit of 512 bytes");
    report.require(source.action.is_empty() != source.permissions.is_empty(), "", "set either action or permissions");
    let fits = source.permissions.is_empty() || &*callee.name != WILDCARD;
    report.require(fits, "permissions", "the destination `*` cannot have permissions");
    report.peer("peer", peer);
    report.partition("partition", partition);
    report.unsupported("samenessGroup", sameness_group, "a deny applies to local callers, and anything else to none");
    let action = report.choose("action", &source.action, &ACTIONS);
    let permissions = report.each("permissions", &source.permissions, permission);
    let denies = action == Some(Action::Deny);
    let exact = |name: &str| (name != WILDCARD).then(|| name.to_owned());
    (peer.is_empty() && !is_foreign(partition) && (sameness_group.is_empty() || denies)).then(|| Intention {
        label: format!("{caller} => {callee}"),
        // A bare name in a deny covers every namespace, so that a configuration written without them fails closed.
        source_namespace: exact(&caller.namespace).filter(|_| !denies || !source.namespace.is_empty()),
        source_name: exact(&caller.name),
        action,
        permissions,
        only_denies: false,
    })
}

/// What the permissions of a bare name deny, they deny in every namespace. What they allow stays in its own.
fn denials_elsewhere(own: &Intention) -> Option<Intention> {
    let denies = own.permissions.iter().any(|permission| permission.action == Action::Deny);
    denies.then(|| Intention { source_namespace: None, only_denies: true, ..own.clone() })
}

fn permission(permission: &model::Permission, report: &mut Report) -> Permission {
    report.require(!permission.action.is_empty(), "action", "the action is missing");
    report.require(!is_unset(&permission.http), "http", "a permission needs something to match");
    check_jwt(&permission.jwt, report);
    Permission {
        action: report.choose("action", &permission.action, &ACTIONS).unwrap_or(Action::Deny),
        matcher: report.within("http", |report| matching::matcher(&(&permission.http).into(), report)),
    }
}

fn check_wildcards(field: &str, ServiceName { namespace, name }: &ServiceName, report: &mut Report) {
    let is_partial = |text: &str| text != WILDCARD && text.contains('*');
    report.require(!is_partial(name) && !is_partial(namespace), field, "a wildcard must be a lone `*`");
    report.require(&**namespace != WILDCARD || &**name == WILDCARD, field, "the namespace `*` needs the name `*`");
}

fn check_jwt(jwt: &JwtRequirement, report: &mut Report) {
    report.each("jwt.providers", &jwt.providers, |provider, report| {
        report.require(!provider.name.is_empty(), "name", "the name is missing");
    });
    report.unsupported("jwt", jwt, "tokens cannot be verified, so the service refuses all traffic");
}
