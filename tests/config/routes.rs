//! What `check` says of Gateway API objects.

use crate::support::Folder;

const HEAD: &str = "---\napiVersion: gateway.networking.k8s.io/v1\nmetadata: {name: edge}\n";

/// The route's spec is on line 10.
fn check(route: &str) -> (i32, String) {
    let gateway = "kind: Gateway\nspec: {gatewayClassName: x, listeners: [{name: web, port: 80, protocol: HTTP}]}";
    let service =
        "---\n{apiVersion: v1, kind: Service, metadata: {name: api}, spec: {ports: [{port: 80, targetPort: a}]}}";
    let text = format!("{HEAD}{gateway}\n{HEAD}kind: HTTPRoute\nspec: {{{route}}}\n{service}\n");
    let run = Folder::with("routes.yaml", text).run(&["check", "."]);
    (run.code, run.stderr)
}

#[test]
fn each_mistake_is_named_with_its_line_and_field() {
    let rewrite = "{type: URLRewrite, urlRewrite: {path: {type: ReplacePrefixMatch, replacePrefixMatch: /b}}}";
    let injected = r#"{type: RequestHeaderModifier, requestHeaderModifier: {set: [{name: a, value: "b\r\nc: d"}]}}"#;
    for (rule, code, part) in [
        ("matches: [{path: {type: Prefix, value: /a}}]", 1, "path.type: `Prefix` is not one of"),
        ("matches: [{path: {value: /a/../b}}]", 1, "path.value: a path cannot hold"),
        (
            "matches: [{headers: [{type: RegularExpression, name: a, value: '('}]}]",
            1,
            "not a usable regular expression",
        ),
        (&format!("matches: [{{path: {{type: Exact, value: /a}}}}], filters: [{rewrite}]"), 1, "exactly one match"),
        (&format!("filters: [{injected}]"), 1, "line break"),
        ("filters: [{type: RequestRedirect}]", 1, "filters[0]: a filter needs a type"),
        ("timeouts: {request: 1.5s}", 1, "timeouts.request: expected a duration"),
        ("timeouts: {request: 1s, backendRequest: 2s}", 1, "cannot be longer"),
        ("backendRefs: [{name: api}]", 1, "backendRefs[0].port: a Service needs its port"),
        ("backendRef: []", 1, "did you mean `backendRefs`"),
        ("backendRefs: [{name: api, port: 81}]", 0, "has no TCP port 81"),
        ("backendRefs: [{name: apy, port: 80}]", 0, "the Service apy does not exist"),
    ] {
        let (found, said) = check(&format!("parentRefs: [{{name: edge}}], rules: [{{{rule}}}]"));
        assert!(
            found == code && said.contains("routes.yaml:10") && part.split(": ").all(|it| said.contains(it)),
            "{rule}: {found} {said}"
        );
    }
}

#[test]
fn a_route_that_attaches_to_nothing_is_a_warning() {
    assert_eq!(
        check("parentRefs: [{name: edge}], rules: [{backendRefs: [{name: api, port: 80}]}]"),
        (0, String::new())
    );
    for parent in ["{name: edge, sectionName: tls}", "{name: egde}", "{kind: Service, name: api}"] {
        let (code, said) = check(&format!("parentRefs: [{parent}]"));
        assert!(code == 0 && said.contains("not-attached"), "{parent}: {said}");
    }
}
