//! WebSocket, with a real library at both ends.

use std::net::SocketAddr;

use futures_util::future::join_all;
use futures_util::{SinkExt, StreamExt};
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::{Error, Message};
use tokio_tungstenite::{WebSocketStream, accept_async, client_async};

use crate::http1::Ends;
use crate::support::*;

pub type Socket = WebSocketStream<BufReader<TcpStream>>;

/// Makes the application greet with its id and then echo.
pub async fn echo(instance: &Instance) {
    let id = instance.id.clone();
    instance.app.take_over().await.serve(move |connection| {
        let greeting = Message::text(&id);
        async move {
            let (mut to, from) = accept_async(connection.0).await.unwrap().split();
            to.send(greeting).await.unwrap();
            let data = from.filter(|message| std::future::ready(message.as_ref().is_ok_and(Message::is_binary)));
            let _ = data.forward(to).await;
        }
    });
}

async fn try_open(address: SocketAddr, path: &str) -> Result<(Socket, String), Error> {
    let (mut socket, _) = soon("101", client_async(format!("ws://api{path}"), Raw::connect(address).await.0)).await?;
    let greeting = soon("the greeting", socket.next()).await.unwrap()?.to_string();
    Ok((socket, greeting))
}

pub async fn open(address: SocketAddr, path: &str) -> Socket {
    try_open(address, path).await.unwrap().0
}

pub async fn assert_echoes(socket: &mut Socket) {
    let message = Message::binary(payload_bytes(100_000));
    socket.send(message.clone()).await.unwrap();
    assert!(soon("the echo", socket.next()).await.unwrap().unwrap() == message);
}

#[tokio::test]
async fn sockets_go_through_the_router_and_the_splitter_and_outlive_the_request_timeout() {
    let mesh = Mesh::new("http").await;
    let instances = mesh.two_versions().await;
    join_all(instances.iter().map(echo)).await;
    mesh.split("api", 0);
    let beta = "{match: {http: {pathPrefix: /beta}}, destination: {serviceSubset: v2, requestTimeout: 4s}}";
    mesh.entry("ServiceRouter", "api", &format!("routes: [{beta}]"));
    let web = mesh.caller("api").await;

    let sockets = join_all(["/beta", "/", "/beta", "/"].map(|path| try_open(web.upstream(), path))).await;
    sleep(ms(4200)).await;
    for (opened, expected) in sockets.into_iter().zip(["api-2", "api-1"].repeat(2)) {
        let (mut socket, greeting) = opened.unwrap();
        assert_eq!(greeting, expected);
        assert_echoes(&mut socket).await;
        socket.close(None).await.unwrap();
        assert!(soon("the closing handshake", socket.next()).await.unwrap().unwrap().is_close());
    }
}

#[tokio::test]
async fn the_handshake_is_authorised() {
    let mesh = Mesh::new("http").await;
    mesh.intentions("api", "{name: web, permissions: [{action: deny, http: {pathPrefix: /admin}}]}");
    let (web, api) = mesh.pair().await;
    echo(&api).await;
    assert!(matches!(try_open(web.upstream(), "/admin").await, Err(Error::Http(reply)) if reply.status() == 403));
    assert_echoes(&mut open(web.upstream(), "/chat").await).await;
}

#[tokio::test]
async fn any_upgrade_becomes_a_tunnel_after_the_101_and_loses_no_early_byte() {
    let ends = Ends::new("http").await;
    let upgrade = "Connection: Upgrade\r\nUpgrade: SPDY/3.1\r\n\r\n";
    let (mut caller, mut app, head) = ends.send(format!("GET / HTTP/1.1\r\nHost: api\r\n{upgrade}early")).await;
    assert!(head.contains("SPDY/3.1"), "{head}");
    app.send(format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}eager")).await;
    assert_eq!(caller.reply().await.header("upgrade"), "SPDY/3.1");
    caller.expect("eager").await;
    app.expect("early").await;
}
