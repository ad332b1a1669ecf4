//! A key-value service on tokio, whose clients talk to it over in-memory streams.

use fastrand::Rng;
use synthetic::{Checksum, Run};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, DuplexStream, duplex};
use tokio::sync::{mpsc, oneshot};

use crate::words::{Map, sentence, word};

/// Stores a value under a key, and answers with the value that was there.
struct Swap {
    key: String,
    value: String,
    reply: oneshot::Sender<Option<String>>,
}

/// Many clients connect, send twenty requests and hang up. Each request is a task that asks a store.
pub fn tokio(run: &mut Run) -> Checksum {
    let (stores, clients) = (run.total(4), run.total(64));
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder.worker_threads(run.threads).build().unwrap();
    run.timed(|| {
        runtime.block_on(async {
            let stores: Vec<_> = (0..stores).map(|_| start_store()).collect();
            let start = |id| tokio::spawn(client(id, stores[id % stores.len()].clone()));
            let mut sums = Vec::new();
            for client in Vec::from_iter((0..clients).map(start)) {
                sums.push(client.await.unwrap());
            }
            sums.into_iter().collect()
        })
    })
}

fn start_store() -> mpsc::Sender<Swap> {
    let (sender, mut requests) = mpsc::channel(64);
    tokio::spawn(async move {
        let mut map = Map::default();
        while let Some(Swap { key, value, reply }) = requests.recv().await {
            reply.send(map.insert(key, value)).unwrap();
        }
    });
    sender
}

async fn serve(stream: DuplexStream, store: mpsc::Sender<Swap>) {
    let mut lines = BufReader::new(stream).lines();
    while let Some(line) = lines.next_line().await.unwrap() {
        let response = tokio::spawn(handle(line, store.clone())).await.unwrap();
        let stream = lines.get_mut();
        stream.write_all(response.as_bytes()).await.unwrap();
    }
}

async fn handle(request: String, store: mpsc::Sender<Swap>) -> String {
    let (key, value) = request.split_once('=').unwrap();
    let (key, value) = (key.to_owned(), value.to_owned());
    let (reply, answer) = oneshot::channel();
    store.send(Swap { key, value, reply }).await.unwrap();
    format!("was {}\n", answer.await.unwrap().unwrap_or_default())
}

/// Keys begin with the client's number, so its answers do not depend on the order of tasks.
async fn client(id: usize, store: mpsc::Sender<Swap>) -> Checksum {
    let mut rng = Rng::with_seed(id as u64);
    let mut sum = Checksum::default();
    for _ in 0..50 {
        let (near, far) = duplex(4096);
        tokio::spawn(serve(far, store.clone()));
        let mut lines = BufReader::new(near).lines();
        for _ in 0..20 {
            let request = format!("{id}/{}={}\n", word(&mut rng), sentence(&mut rng, 12));
            let stream = lines.get_mut();
            stream.write_all(request.as_bytes()).await.unwrap();
            sum.add(lines.next_line().await.unwrap().unwrap().len());
        }
    }
    sum
}
