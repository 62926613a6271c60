//! Sends one case's request, and holds what happened against each key of `expect`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use serde_json::{Value, json};

use crate::support::*;
use crate::world::RenderContext;

const SHARE_TOLERANCE: f64 = 0.05;

/// Returns what did not hold.
pub async fn run(world: &mut RenderContext, case: &Value) -> Vec<String> {
    let expect = case["expect"].as_object().unwrap();
    script_backends(world, case);
    let replies = send(world, &case["request"]).await;
    let mirrors = expect.get("mirroredTo").map(texts).unwrap_or_default();
    let has_copy = |service: &&str| world.backends[*service].app().requests() > 0;
    let start = Instant::now();
    while !mirrors.iter().all(has_copy) && start.elapsed() < PATIENCE {
        sleep(ms(10)).await;
    }
    let mut failures = Vec::new();
    if !expect.contains_key("backend") && !expect.contains_key("shares") {
        failures.extend(replies.iter().find_map(|reply| answerer(world, reply)).map(|it| format!("{it} answered")));
    }
    for (key, expected) in expect {
        let found = match &**key {
            "shares" => shares(world, &replies, expected),
            "conditions" => conditions(world, &case["request"]["to"], expected),
            "mirroredTo" => json!(mirrors.iter().copied().filter(has_copy).collect::<Vec<_>>()),
            _ => {
                let mut each = replies.iter().map(|reply| observe(world, reply, key, expected));
                each.find(|found| found != expected).unwrap_or(expected.clone())
            }
        };
        failures.extend((found != *expected).then(|| format!("{key} is {found}, not {expected} ({:?})", replies[0])));
    }
    failures
}

fn script_backends(world: &RenderContext, case: &Value) {
    let (script, is_grpc) = (&case["backendScript"], case["request"]["grpc"] == true);
    let tries = Arc::new(AtomicU64::new(0));
    for backend in world.backends.values() {
        let (script, tries) = (script.clone(), tries.clone());
        backend.app().take_seen();
        backend.app().script(move |_| {
            let answer = match script["failStatus"].as_u64() {
                Some(status) if Some(tries.fetch_add(1, SeqCst)) < script["failFirst"].as_u64() => {
                    Answer::status(status as u16)
                }
                _ if is_grpc => Answer::grpc(0),
                _ => Answer::status(200),
            };
            let answer =
                pairs(&script["responseHeaders"]).fold(answer, |answer, (name, value)| answer.header(name, value));
            answer.after(ms(script["delayMs"].as_u64().unwrap_or(0)))
        });
    }
}

async fn send(world: &mut RenderContext, case: &Value) -> Vec<Reply> {
    let [method, host, path] = ["method", "host", "path"].map(|key| case[key].as_str().unwrap());
    let (stream, mut replies) = (world.connect(case).await, Vec::new());
    let repeat = case["repeat"].as_u64().unwrap_or(1);
    if case["grpc"] == true || method == "HEAD" {
        let is_grpc = case["grpc"] == true;
        let mut client = if is_grpc { Client::http2_over(stream).await } else { Client::http1_over(stream).await };
        for _ in 0..repeat {
            let call = if is_grpc { grpc(path) } else { request(method, path) }.header("host", host);
            let call = pairs(&case["headers"]).fold(call, |call, (name, value)| call.header(name, value));
            replies.push(client.send(call).await);
        }
        return replies;
    }
    // Written by hand, so that names keep their spelling.
    let lines: String = pairs(&case["headers"]).map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    let mut connection = Raw::over(stream);
    for _ in 0..repeat {
        connection.send(format!("{method} {path} HTTP/1.1\r\nHost: {host}\r\n{lines}\r\n")).await;
        replies.push(connection.reply().await);
    }
    replies
}

/// What there is in place of `expected`, in the same shape.
fn observe(world: &RenderContext, reply: &Reply, key: &str, expected: &Value) -> Value {
    let backend = answerer(world, reply);
    let seen = || backend.map(|service| world.backends[service].app().last());
    match key {
        "status" => json!(reply.status),
        "grpcStatus" => match reply.status {
            404 => json!(12),
            503 => json!(14),
            _ => json!(reply.grpc_status().parse::<u8>().ok()),
        },
        "backend" => json!(backend),
        "path" => json!(seen().map(|seen| seen.target)),
        "host" => json!(seen().map(|seen| seen.host)),
        "headers" => json!(seen().map(|seen| headers(expected, |name| seen.header(name)))),
        "responseHeaders" => headers(expected, |name| reply.header(name)),
        "absentHeaders" => json!(seen().map(|seen| absent(expected, &seen.headers))),
        "absentResponseHeaders" => absent(expected, &reply.headers),
        "location" => json!(reply.header("location")),
        "tries" => {
            let counted = world.backends.iter().filter(|(service, _)| backend.is_none_or(|it| it == *service));
            json!(counted.map(|(_, backend)| backend.app().requests()).sum::<usize>())
        }
        _ => panic!("the runner does not know the expectation {key}"),
    }
}

fn answerer<'a>(world: &'a RenderContext, reply: &Reply) -> Option<&'a str> {
    let id = reply.header("x-instance");
    world.backends.iter().find(|(_, backend)| backend.id() == id).map(|(service, _)| &**service)
}

fn headers(expected: &Value, read: impl Fn(&str) -> String) -> Value {
    let tidy = |value: &str| value.replace('|', ",").split(',').map(str::trim_start).collect::<Vec<_>>().join(",");
    let found = |(name, wanted): (&str, &str)| {
        let value = read(name);
        (name.to_owned(), if tidy(&value) == tidy(wanted) { wanted.to_owned() } else { value })
    };
    pairs(expected).map(found).collect()
}

fn absent(names: &Value, headers: &http::HeaderMap) -> Value {
    texts(names).into_iter().filter(|name| !headers.contains_key(*name)).collect()
}

fn shares(world: &RenderContext, replies: &[Reply], expected: &Value) -> Value {
    let mut found: BTreeMap<String, f64> = BTreeMap::new();
    for reply in replies {
        let outcome = answerer(world, reply).map_or(reply.status.to_string(), str::to_owned);
        *found.entry(outcome).or_default() += 1.0 / replies.len() as f64;
    }
    let is_close = |(outcome, share): (&String, &Value)| {
        (found.get(outcome).unwrap_or(&0.0) - share.as_f64().unwrap()).abs() <= SHARE_TOLERANCE
    };
    let holds = expected.as_object().unwrap().iter().all(is_close) && found.keys().all(|it| !expected[it].is_null());
    if holds { expected.clone() } else { json!(found) }
}

/// A route with several parents is judged for the one that the request goes to.
fn conditions(world: &RenderContext, to: &Value, expected: &Value) -> Value {
    let dialled = to["gateway"].as_str().or(to["service"].as_str()).and_then(|name| name.rsplit('/').next());
    let found = |wanted: &Value| {
        let name = wanted["route"].as_str().unwrap().trim_start_matches("default/");
        let routes = world.statuses["routes"].as_array().unwrap().iter().filter(|route| route["name"] == name);
        let mut parents: Vec<_> = routes.flat_map(|route| route["parents"].as_array().unwrap()).collect();
        let is_dialled = |parent: &&Value| parent["parentRef"]["name"].as_str() == dialled;
        if parents.iter().any(is_dialled) {
            parents.retain(is_dialled);
        }
        let all: Vec<_> = parents.iter().flat_map(|parent| parent["conditions"].as_array().unwrap()).collect();
        let is_it =
            |it: &&Value| ["type", "status", "reason"].iter().all(|key| wanted.get(key).is_none_or(|x| *x == it[key]));
        if all.iter().any(is_it) { wanted.clone() } else { json!(all) }
    };
    expected.as_array().unwrap().iter().map(found).collect()
}

fn texts(list: &Value) -> Vec<&str> {
    list.as_array().map_or_else(|| list.as_str().into_iter().collect(), |all| all.iter().flat_map(texts).collect())
}

/// A list stands for a repeated header.
fn pairs(map: &Value) -> impl Iterator<Item = (&str, &str)> {
    map.as_object()
        .into_iter()
        .flatten()
        .flat_map(|(name, values)| texts(values).into_iter().map(|value| (&**name, value)))
}
