//! One page in headless Chromium, driven over the DevTools protocol.

use std::process::Command;

use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_tungstenite::WebSocketStream;

use crate::support::*;

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
    --disable-component-update --disable-sync --disable-dev-shm-usage --no-proxy-server --remote-debugging-port=0";

pub struct Page {
    socket: WebSocketStream<TcpStream>,
    session: Option<Value>,
    calls: u64,
    /// Exceptions, refusals under the content security policy, and failed loads.
    pub complaints: Vec<String>,
    _browser: Process,
}

impl Page {
    pub async fn open(mesh: &Mesh, Admin(admin): Admin) -> Self {
        let mut command = Command::new("chromium");
        command.args(FLAGS.split_whitespace()).args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        command.arg(format!("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {}", admin.ip()));
        command.arg(format!("--user-data-dir={}", mesh.path("chromium").display()));
        let browser = Process::spawn("chromium", command);
        browser.logs("DevTools listening on").await;
        let url = browser.log().split_whitespace().find(|word| word.starts_with("ws://")).unwrap().to_owned();
        let stream = TcpStream::connect(url.split('/').nth(2).unwrap()).await.unwrap();
        let (socket, _) = tokio_tungstenite::client_async(url, stream).await.unwrap();

        let mut page = Self { socket, session: None, calls: 0, complaints: Vec::new(), _browser: browser };
        let target = page.call("Target.createTarget", json!({"url": "about:blank"})).await["targetId"].take();
        let mut attached = page.call("Target.attachToTarget", json!({"targetId": target, "flatten": true})).await;
        page.session = Some(attached["sessionId"].take());
        page.call("Log.enable", json!({})).await;
        page.call("Runtime.enable", json!({})).await;
        page.resize(1280).await;
        page.call("Page.navigate", json!({"url": format!("http://{admin}/")})).await;
        page
    }

    pub async fn resize(&mut self, width: u32) {
        let metrics = json!({"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", metrics).await;
    }

    pub async fn eval(&mut self, script: &str) -> Value {
        let mut outcome = self.call("Runtime.evaluate", json!({"expression": script, "returnByValue": true})).await;
        assert!(outcome["exceptionDetails"].is_null(), "{script}: {outcome}");
        outcome["result"]["value"].take()
    }

    /// Waits until the text of the first such element has all these parts. Any run of white space counts as a space.
    pub async fn shows(&mut self, selector: &str, parts: &[&str]) {
        let script = format!(r"document.querySelector({})?.innerText.replace(/\s+/g, ' ') ?? ''", json!(selector));
        let start = Instant::now();
        loop {
            let text = self.eval(&script).await;
            if parts.iter().all(|part| text.as_str().unwrap().contains(part)) {
                return;
            }
            assert!(start.elapsed() < PATIENCE, "{selector} lacks some of {parts:?}: {text} {:?}", self.complaints);
            sleep(ms(100)).await;
        }
    }

    pub async fn call(&mut self, method: &str, params: Value) -> Value {
        self.calls += 1;
        let mut call = json!({"id": self.calls, "method": method, "params": params});
        self.session.iter().for_each(|session| call["sessionId"] = session.clone());
        self.socket.send(call.to_string().into()).await.unwrap();
        loop {
            let message = soon(method, self.socket.next()).await.unwrap().unwrap();
            let mut message: Value = serde_json::from_str(message.to_text().unwrap()).unwrap();
            if message["id"] == self.calls {
                assert!(message["error"].is_null(), "{method}: {message}");
                return message["result"].take();
            }
            if message["method"] == "Runtime.exceptionThrown" || message["params"]["entry"]["level"] == "error" {
                self.complaints.push(message["params"].to_string());
            }
        }
    }
}
