//! Accepts HTTP connections, and bounds their number, time and memory.

use std::{collections::VecDeque, time::Duration};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinHandle,
};

const MAX_CONNECTIONS: usize = 64;
const MAX_HEAD_BYTES: usize = 32 << 10;
/// A connection carries one request, and has this long for it and the response.
const LIFETIME: Duration = Duration::from_secs(10);

pub async fn run(mut listener: TcpListener, router: Router) {
    let mut open = VecDeque::<JoinHandle<()>>::new();
    loop {
        // Unlike tokio's, this `accept` waits out errors such as a lack of file descriptors.
        let (stream, _) = axum::serve::Listener::accept(&mut listener).await;
        open.retain(|task| !task.is_finished());
        // Closing the oldest keeps idle connections from failing a health check.
        if open.len() >= MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        open.push_back(tokio::spawn(answer(stream, router.clone())));
        // Lets a burst of requests be answered before they count as open.
        tokio::task::yield_now().await;
    }
}

async fn answer(stream: TcpStream, router: Router) {
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router));
    if let Ok(Err(error)) = tokio::time::timeout(LIFETIME, connection).await {
        tracing::debug!(%error, "an HTTP connection failed");
    }
}
