//! Long runs and large bodies. `--nocapture` shows what they measure.

use pointsman::transport::flow::DEFAULT_BUDGET;

use crate::support::*;

fn setting(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| text.parse().unwrap_or_else(|error| panic!("{variable}: {error}")))
}

/// Steady traffic and one endless stream, while tables are swapped, leaves expire and the root is replaced.
#[tokio::test]
async fn soak() {
    let length = secs(setting("SOAK_SECONDS", 30));
    let lifetime = (length / 2).clamp(secs(15), secs(60));
    let mesh = Mesh::new("http").await;
    let renew = async || drop(mesh.run(&format!("ca issue web api --ttl {}s", lifetime.as_secs())).await.success());
    renew().await;
    let [v1, v2] = mesh.two_versions().await;
    let web = mesh.caller("api").await;
    let call = |id| if id % 2 == 0 { get("/bytes/2000") } else { post("/", "order") };
    let (load, start) = (Load::start(web.upstream(), 2, call).await, Instant::now());
    let (feed, body) = channel();
    let mut stream = web.http2().await.open(request("POST", "/echo").body(body)).await.into_body();
    let (first_root, instances) = (mesh.read("certs/ca.pem"), [&web, &v1, &v2]);

    let renew_leaves = async {
        while start.elapsed() + lifetime / 2 < length {
            sleep(lifetime / 4).await;
            renew().await;
        }
    };
    let rotate_root = async {
        sleep(length / 3).await;
        mesh.run("ca rotate").await.success();
    };
    let swap_tables = async {
        let mut usage = Vec::new();
        while start.elapsed() < length {
            web.admin.reloads(|| mesh.split("api", 10 + usage.len() as u32 % 80)).await;
            web.get("/").await.assert_ok();
            feed.data("still here").await;
            assert_eq!(next_data(&mut stream).await, "still here");
            for instance in instances {
                instance.app.take_seen();
            }
            usage.push(instances.map(|instance| (instance.sidecar.resident_kb(), instance.sidecar.descriptors())));
            sleep(ms(500)).await;
        }
        usage
    };
    let ((), (), usage) = tokio::join!(renew_leaves, rotate_root, swap_tables);

    let report = load.finish().await;
    println!("{} requests and {} table swaps in {length:?}, with leaves of {lifetime:?}", report.0.len(), usage.len());
    report.assert_no_failure();
    assert!(report.answered_by("api-1") > 0 && report.answered_by("api-2") > 0);
    assert!(!mesh.read("certs/ca.pem").contains(&first_root));
    // The first quarter is for warming up.
    let quarter = usage.len() / 4;
    for (index, instance) in instances.iter().enumerate() {
        let most = |samples: &[[(u64, u64); 3]]| {
            samples.iter().map(|sample| sample[index]).fold((0, 0), |most, now| (most.0.max(now.0), most.1.max(now.1)))
        };
        let (early, late) = (most(&usage[quarter..2 * quarter]), most(&usage[3 * quarter..]));
        println!("{}: {} kB and {} descriptors, then {} kB and {}", instance.id, early.0, early.1, late.0, late.1);
        assert!(late.0 <= early.0 + 2048 && late.1 <= early.1 + 8, "{} has grown", instance.id);
    }
}

#[tokio::test]
async fn transfer() {
    let bytes = setting("TRANSFER_MB", 100) * 1_000_000;
    for protocol in ["http", "http2"] {
        let mesh = Mesh::new(protocol).await;
        let (web, api) = mesh.pair().await;
        let mut client = if protocol == "http" { web.http1().await } else { web.http2().await };
        let start = Instant::now();
        let upload = client.open_patiently(request("PUT", "/").body(payload(bytes)));
        let response = tokio::time::timeout(PATIENCE + ms(bytes / 1000), upload).await.expect("the upload hangs");
        let reply = Reply::read(response.unwrap()).await.unwrap();
        assert_eq!((reply.header("x-received"), &*reply.header("x-intact")), (bytes.to_string(), "true"));
        let uploaded = start.elapsed();
        Checker::read(client.open(get(&format!("/bytes/{bytes}"))).await.into_body()).await.assert_whole(bytes);

        let peaks = [&web, &api].map(|instance| instance.sidecar.peak_resident_kb());
        let downloaded = start.elapsed() - uploaded;
        println!("{protocol}: {bytes} bytes up in {uploaded:.1?} and down in {downloaded:.1?}, peaks of {peaks:?} kB");
        let resting = mesh.service("idle").start().await.sidecar.peak_resident_kb();
        // HTTP/2 windows follow one measured round trip, which a busy machine inflates. The buffer budget bounds them.
        let windows = if protocol == "http2" { DEFAULT_BUDGET as u64 / 1024 } else { 0 };
        assert!(peaks.iter().all(|peak| *peak < resting + 16_000 + windows), "a sidecar at rest takes {resting} kB");
    }
}
