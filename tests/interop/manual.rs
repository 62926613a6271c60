//! Runs the `sh` blocks of the manual's pages, and compares what they print with the `text` block after each.

use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;

use crate::shell;
use crate::support::*;

const SEPARATOR: &str = "--- next block ---";

fn read(relative: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(relative)).unwrap()
}

/// `pause` runs after each block, as a reader's pause would.
async fn follow(mesh: &Mesh, page: &str, pause: &str) {
    let mut steps: Vec<(&str, &str)> = Vec::new();
    for block in page.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", commands) => steps.push((commands, "")),
            ("text", shown) => steps.last_mut().unwrap().1 = shown,
            _ => {}
        }
    }
    let script: String = steps.iter().map(|(commands, _)| format!("{commands}{pause}\necho {SEPARATOR}\n")).collect();
    mesh.write("page.sh", &format!("trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{script}"));
    fs::create_dir(mesh.path("bin")).unwrap();
    std::os::unix::fs::symlink(binary(), mesh.path("bin/pointsman")).unwrap();
    let printed = shell(mesh, "PATH=$PWD/bin:$PATH TMPDIR=$PWD timeout 110 bash -e page.sh").await.success();

    assert!(steps.iter().any(|(_, shown)| !shown.is_empty()));
    for ((commands, shown), printed) in steps.iter().zip(printed.split(SEPARATOR)) {
        assert!(shown.is_empty() || agrees(shown, printed), "{commands}\nprints:{printed}\nand not:\n{shown}");
    }
}

/// Word by word. An ellipsis stands for any one word, and a count may differ as a fair draw does.
fn agrees(shown: &str, printed: &str) -> bool {
    let same = |(shown, printed): (&str, &str)| match (shown.parse::<f64>(), printed.parse::<f64>()) {
        (Ok(shown), Ok(printed)) => (shown - printed).abs() <= 5.0 * shown.sqrt(),
        _ => shown == printed || shown.starts_with('…'),
    };
    let (shown, printed) = (shown.split_whitespace(), printed.split_whitespace());
    shown.clone().count() == printed.clone().count() && shown.zip(printed).all(same)
}

#[tokio::test]
async fn the_first_canary_goes_as_written() {
    let mut mesh = Mesh::without_ca("http");
    mesh.net.ip = Ipv4Addr::LOCALHOST.into();
    // Each run of five ports keeps its last digit, which the page computes. A reader's own may be in use.
    let base = loop {
        let base = fastrand::u16(1000..3000);
        if (0..40).all(|port| std::net::TcpListener::bind((mesh.net.ip, base * 10 + port)).is_ok()) {
            break base;
        }
    };
    let ports = regex::Regex::new(r"\b(808|2100|919|1900)(\d|\$n)\b").unwrap();
    let moved = |text: &str| {
        let run = |start: &str| ["808", "2100", "919", "1900"].iter().position(|run| *run == start).unwrap() as u16;
        ports.replace_all(text, |port: &regex::Captures| format!("{}{}", base + run(&port[1]), &port[2])).into_owned()
    };
    for name in ["defaults", "resolver", "router", "services", "splitter"] {
        let file = format!("config/canary/{name}.yaml");
        mesh.write(&file, &moved(&read(&file)));
    }
    let until_settled = r#"
        version() { pointsman explain http://my-app/ "$@" | grep -o 'config version [0-9a-f]*'; }
        while [ -n "$(jobs -pr)" ]; do
          for port in 8081 8082 8083 8084 21001 21002 21003 21004; do
            (: <"/dev/tcp/127.0.0.1/$port") 2>/dev/null || { sleep 0.1; continue 2; }
          done
          [ "$(version --admin 127.0.0.1:19000)" = "$(version --config mesh)" ] && break
          sleep 0.1
        done"#;
    follow(&mesh, &moved(&read("docs/first-canary.md")), &moved(until_settled)).await;
}

#[tokio::test]
async fn the_certificates_are_made_as_written_and_sidecars_take_openssls() {
    let mesh = Mesh::without_ca("http");
    follow(&mesh, &read("docs/certificates.md"), "").await;
    let _api = mesh.service("my-app").certs("own").start().await;
    mesh.service("web").upstream("my-app").certs("own").start().await.get("/").await.assert_ok();
}
