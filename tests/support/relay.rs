//! A TCP relay that stands in for a network path, with a delay and a bandwidth that its connections share.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::net::listen;

#[derive(Clone, Copy, Default)]
pub struct Network {
    /// In each direction.
    pub delay: Duration,
    /// In each direction. `None` is unlimited.
    pub bytes_per_second: Option<u32>,
}

/// Stops when dropped.
pub struct Relay {
    to_server: Arc<Mutex<Direction>>,
    to_client: Arc<Mutex<Direction>>,
    _server: JoinSet<()>,
}

#[derive(Default)]
struct Direction {
    /// When the bytes that have entered so far have all been sent.
    busy_until: Option<Instant>,
    /// The bytes that each connection has delivered, in the order of accepting.
    delivered: Vec<usize>,
    in_flight: usize,
    peak_in_flight: usize,
}

impl Relay {
    pub fn start(address: SocketAddr, server: SocketAddr, network: Network) -> Self {
        let listener = listen(address);
        let directions: [Arc<Mutex<Direction>>; 2] = Default::default();
        let [to_server, to_client] = directions.clone();
        let mut task = JoinSet::new();
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                directions.iter().for_each(|direction| direction.lock().unwrap().delivered.push(0));
                connections.spawn(relay(client, server, network, connections.len(), directions.clone()));
            }
        });
        Self { to_server, to_client, _server: task }
    }

    /// How many it has accepted so far.
    pub fn connections(&self) -> usize {
        self.uploaded().len()
    }

    /// For each connection, the bytes that have reached the server.
    pub fn uploaded(&self) -> Vec<usize> {
        self.to_server.lock().unwrap().delivered.clone()
    }

    /// For each connection, the bytes that have reached the client.
    pub fn downloaded(&self) -> Vec<usize> {
        self.to_client.lock().unwrap().delivered.clone()
    }

    /// The most bytes that were on their way to clients at one time.
    pub fn peak_download_in_flight(&self) -> usize {
        self.to_client.lock().unwrap().peak_in_flight
    }
}

async fn relay(
    mut client: TcpStream,
    server: SocketAddr,
    network: Network,
    connection: usize,
    [to_server, to_client]: [Arc<Mutex<Direction>>; 2],
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    for stream in [&client, &server] {
        stream.set_nodelay(true)?;
        if network.bytes_per_second.is_some() {
            // The backlog then builds up at the sender, as it does on a narrow path.
            SockRef::from(stream).set_recv_buffer_size(64 << 10)?;
        }
    }
    let (client_reader, client_writer) = client.split();
    let (server_reader, server_writer) = server.split();
    let upload = carry(client_reader, server_writer, network, connection, &to_server);
    let download = carry(server_reader, client_writer, network, connection, &to_client);
    tokio::try_join!(upload, download).map(drop)
}

async fn carry(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    network: Network,
    connection: usize,
    direction: &Mutex<Direction>,
) -> std::io::Result<()> {
    let (sender, mut in_flight) = mpsc::channel(1024);
    let enter = async move {
        // A narrow path takes 20 ms of data at a time, so that its connections take turns.
        let mut buffer = vec![0; network.bytes_per_second.map_or(64 << 10, |rate| rate as usize / 50)];
        while let Ok(length @ 1..) = from.read(&mut buffer).await {
            let sent = direction.lock().unwrap().admit(length, network);
            let _ = sender.send((sent + network.delay, buffer[..length].to_vec())).await;
            if network.bytes_per_second.is_some() {
                sleep_until(sent).await;
            }
        }
        Ok(())
    };
    let leave = async {
        while let Some((arrival, bytes)) = in_flight.recv().await {
            sleep_until(arrival).await;
            {
                let mut direction = direction.lock().unwrap();
                direction.in_flight -= bytes.len();
                direction.delivered[connection] += bytes.len();
            }
            to.write_all(&bytes).await?;
        }
        to.shutdown().await
    };
    tokio::try_join!(enter, leave).map(drop)
}

impl Direction {
    /// Returns when the last of these bytes has been sent.
    fn admit(&mut self, length: usize, network: Network) -> Instant {
        self.in_flight += length;
        self.peak_in_flight = self.peak_in_flight.max(self.in_flight);
        let start = self.busy_until.map_or(Instant::now(), |busy_until| busy_until.max(Instant::now()));
        let duration = network.bytes_per_second.map(|rate| Duration::from_secs(length as u64) / rate);
        *self.busy_until.insert(start + duration.unwrap_or_default())
    }
}
