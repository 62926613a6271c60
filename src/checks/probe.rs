//! One run of one check.

use anyhow::{Context, Result, bail, ensure};
use bytes::{BufMut, Bytes};
use http::header::{ACCEPT, CONTENT_TYPE, HOST, LOCATION, TE, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};

use super::connect::{Tls, connect};
use super::verdict::Outcome;
use crate::routing::{Probe, Status};

const MAX_REDIRECTS: usize = 10;
const MAX_GRPC_REPLY_BYTES: usize = 4096;
/// A framed `HealthCheckResponse { status: SERVING }`, after the compression flag and the length.
const SERVING: &[u8] = &[0x08, 0x01];

/// An error is a critical result.
pub async fn run(probe: &Probe) -> Result<Outcome> {
    match probe {
        Probe::Tcp { address } => connect(address, None).await.map(|_| Outcome::new(Status::Passing, "")),
        Probe::Http { url, method, headers, body, follow_redirects, tls_skip_verify, tls_server_name } => {
            let method = if method.is_empty() { "GET" } else { method };
            let mut request = Request::builder().method(method).uri(url).body(Bytes::from(body.clone()))?;
            for (name, value) in headers {
                request.headers_mut().append(HeaderName::try_from(name)?, value.parse()?);
            }
            let tls = Tls { skip_verify: *tls_skip_verify, server_name: tls_server_name.as_deref(), alpn: b"http/1.1" };
            http(request, *follow_redirects, tls).await
        }
        Probe::Grpc { address, tls, tls_skip_verify, tls_server_name } => {
            let settings = Tls { skip_verify: *tls_skip_verify, server_name: tls_server_name.as_deref(), alpn: b"h2" };
            let (address, service) = address.split_once('/').unwrap_or((address, ""));
            grpc(address, service, tls.then_some(settings)).await
        }
    }
}

async fn http(mut request: Request<Bytes>, follow_redirects: bool, tls: Tls<'_>) -> Result<Outcome> {
    for _ in 0..=MAX_REDIRECTS {
        let response = exchange(request.clone(), tls).await?;
        let code = response.status();
        match response.headers().get(LOCATION) {
            Some(location) if follow_redirects && code.is_redirection() => redirect(&mut request, code, location)?,
            _ if code.is_success() => return Ok(Outcome::new(Status::Passing, "")),
            _ if code == StatusCode::TOO_MANY_REQUESTS => {
                return Ok(Outcome::new(Status::Warning, "the answer is 429"));
            }
            _ => bail!("the answer is {code}"),
        }
    }
    bail!("more than {MAX_REDIRECTS} redirects")
}

async fn exchange(mut request: Request<Bytes>, tls: Tls<'_>) -> Result<Response<()>> {
    let url = std::mem::take(request.uri_mut());
    let (tls, default_port) = match url.scheme_str() {
        Some("http") => (None, 80),
        Some("https") => (Some(tls), 443),
        _ => bail!("{url} is not an http or https URL"),
    };
    let host = url.host().context("the URL has no host")?;
    let address = format!("{host}:{}", url.port_u16().unwrap_or(default_port));
    let headers = request.headers_mut();
    headers.entry(HOST).or_insert(if url.port().is_some() { &address } else { host }.parse()?);
    headers.entry(USER_AGENT).or_insert(HeaderValue::from_static("Pointsman Health Check"));
    headers.entry(ACCEPT).or_insert(HeaderValue::from_static("text/plain, text/*, */*"));
    *request.uri_mut() =
        format!("{}{}", url.path(), url.query().map(|q| format!("?{q}")).unwrap_or_default()).parse()?;

    let (mut sender, connection) = http1::handshake(TokioIo::new(connect(&address, tls).await?)).await?;
    driven_by(connection, async { Ok(sender.send_request(request.map(Full::new)).await?.map(drop)) }).await
}

fn redirect(request: &mut Request<Bytes>, code: StatusCode, location: &HeaderValue) -> Result<()> {
    let (from, location) = (request.uri().clone(), location.to_str()?);
    let (scheme, authority) = from.scheme().zip(from.authority()).context("the URL has no host")?;
    let to: Uri = match location {
        _ if location.starts_with("http://") || location.starts_with("https://") => location.into(),
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{authority}{location}"),
        _ => format!("{scheme}://{authority}{}/{location}", from.path().rsplit_once('/').unwrap_or_default().0),
    }
    .parse()?;
    // The check's headers may hold credentials, which are for its own host alone.
    if to.host() != from.host() {
        *request.headers_mut() = HeaderMap::new();
    }
    if !matches!(code, StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT) {
        (*request.method_mut(), *request.body_mut()) = (Method::GET, Bytes::new());
    }
    *request.uri_mut() = to;
    Ok(())
}

async fn grpc(address: &str, service: &str, tls: Option<Tls<'_>>) -> Result<Outcome> {
    let scheme = if tls.is_some() { "https" } else { "http" };
    let request = Request::post(format!("{scheme}://{address}/grpc.health.v1.Health/Check"))
        .header(CONTENT_TYPE, "application/grpc")
        .header(TE, "trailers")
        .body(Full::new(health_check_request(service)))?;
    let stream = TokioIo::new(connect(address, tls).await?);
    let (mut sender, connection) = http2::handshake(TokioExecutor::new(), stream).await?;
    driven_by(connection, async {
        let (head, body) = sender.send_request(request).await?.into_parts();
        let reply = Limited::new(body, MAX_GRPC_REPLY_BYTES).collect().await.map_err(anyhow::Error::from_boxed)?;
        let code = reply.trailers().unwrap_or(&head.headers).get("grpc-status").context("the answer is not gRPC")?;
        ensure!(code == "0", "the answer has gRPC status {code:?}");
        ensure!(reply.to_bytes().get(5..).is_some_and(|reply| reply.starts_with(SERVING)), "it is not serving");
        Ok(Outcome::new(Status::Passing, ""))
    })
    .await
}

/// A framed `HealthCheckRequest { service }`.
fn health_check_request(service: &str) -> Bytes {
    let mut message = vec![0x0a];
    let mut length = service.len();
    while length >= 0x80 {
        message.push(length as u8 | 0x80);
        length >>= 7;
    }
    message.push(length as u8);
    message.extend(service.bytes());
    let mut frame = vec![0];
    frame.put_u32(message.len() as u32);
    frame.extend(message);
    frame.into()
}

/// Polls the connection in this task, so that a timeout closes it.
async fn driven_by<T>(connection: impl Future, exchange: impl Future<Output = T>) -> T {
    let drive = async {
        connection.await;
        std::future::pending().await
    };
    tokio::select! { result = exchange => result, never = drive => never }
}
