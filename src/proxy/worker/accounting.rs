//! Publishes what a worker has counted, and keeps all workers' buffers within their limit.

use std::sync::atomic::Ordering::Relaxed;

use super::Worker;
use crate::{
    proxy::server::{Io, Server},
    session::Context,
    upstream::Router,
};

impl Worker {
    /// Hands over what has been counted and recorded.
    pub(super) fn publish(&mut self) {
        self.publish_gauges();
        self.state.handle_tick();
        self.recorder.publish(&mut self.state.counters);
    }

    /// Closes the clients that hold the most. One that is within its even share is never the cause,
    /// so the worker that has the larger clients does the closing.
    pub(super) fn enforce_total_buffer(&mut self) {
        let (limit, health) =
            (self.env.config.limits.total_buffer as u64, self.env.outputs.telemetry.health.clone());
        self.state.is_short_of_memory = self.publish_gauges() > limit / 4;
        while self.publish_gauges() > limit {
            let largest = self
                .servers
                .iter()
                .filter_map(|(server, of)| Some((of.router.largest_client()?, server)));
            let share = limit / health.clients.load(Relaxed).max(1);
            match largest.max_by_key(|&((_, bytes), _)| bytes) {
                Some(((client, bytes), server)) if bytes as u64 > share => {
                    let shed = |server: &mut Server, _: &mut Io, cx: &mut Context| {
                        server.router.shed(client, "limits.total_buffer", cx)
                    };
                    self.with_server_boxed(server, Box::new(shed))
                }
                _ => break,
            }
        }
    }

    /// Returns the bytes that all workers have buffered.
    fn publish_gauges(&mut self) -> u64 {
        let health = &self.env.outputs.telemetry.health;
        let gauges = [&health.buffered_bytes, &health.upstream_connections, &health.lanes];
        let measures = [Router::buffered, Router::connection_count, Router::lane_count];
        for ((gauge, measure), published) in
            gauges.into_iter().zip(measures).zip(&mut self.published)
        {
            let own = self.servers.iter().map(|(_, server)| measure(&server.router) as u64).sum();
            gauge.fetch_add(u64::wrapping_sub(own, std::mem::replace(published, own)), Relaxed);
        }
        health.buffered_bytes.load(Relaxed)
    }
}
