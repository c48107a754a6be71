//! The read-only HTTP endpoint: health checks, metrics, the dashboard and its data as JSON.

mod access;
mod api;
mod chart;
mod dashboard;
mod filter;
mod modes;
mod notices;
mod prometheus;
mod rankings;
mod server;
mod shapes;
mod sources;

pub use sources::{Endpoint, Sources};

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::SystemTime,
};

use arc_swap::ArcSwap;
use askama::Template;
use axum::{
    Json, Router,
    extract::{Path, RawQuery, State},
    http::{HeaderName, StatusCode, header},
    middleware,
    response::{Html, IntoResponse, Response},
    routing::get,
};
use tokio::net::TcpListener;

use self::{api::Snapshot, dashboard::Dashboard, filter::FindingFilter, prometheus::Metrics};
use crate::{config::HttpConfig, report::page};

/// Serves until the future is dropped.
pub async fn serve(listener: TcpListener, config: Arc<ArcSwap<HttpConfig>>, sources: Sources) {
    let policies = sources.endpoints.iter().map(|endpoint| endpoint.policy.clone());
    sources.telemetry.traffic.enable_checks(policies.collect());
    sources.telemetry.traffic.name_keys(!config.load().key_shapes);
    let metrics = Arc::new(Metrics::new());
    let scrape = async move |State(sources): SourcesState| {
        with_content_type("text/plain; version=0.0.4; charset=utf-8", metrics.render(&sources))
    };
    let router = Router::new()
        .route("/", get(front_page))
        .route("/style.css", get(with_content_type("text/css; charset=utf-8", page::STYLE)))
        .route(
            "/live.js",
            get(with_content_type("text/javascript; charset=utf-8", dashboard::SCRIPT)),
        )
        .route("/logo.svg", get(with_content_type("image/svg+xml", page::LOGO)))
        .route("/metrics", get(scrape))
        .route(
            "/api/",
            get(async |State(all): SourcesState| Json(Snapshot::of(&all, SystemTime::now()))),
        )
        .route("/api/status", get(async |State(all): SourcesState| Json(api::status(&all))))
        .route("/api/findings", get(findings))
        .route("/api/traffic", get(traffic))
        .route("/api/policy", get(policy))
        .fallback((StatusCode::NOT_FOUND, "Try /, /api/, /metrics, /healthz or /readyz.\n"))
        .layer(middleware::from_fn_with_state(config, access::check))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(readiness))
        .route("/readyz/{endpoint}", get(readiness))
        .layer(middleware::map_response(async |response: Response| (HEADERS, response)))
        .with_state(Arc::new(sources));
    server::run(listener, router).await;
}

type SourcesState = State<Arc<Sources>>;

const HEADERS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
         connect-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
];

async fn front_page(State(sources): SourcesState, RawQuery(query): RawQuery) -> impl IntoResponse {
    let (filter, now) = (FindingFilter::parse(query.as_deref()), SystemTime::now());
    let snapshot = Snapshot::of(&sources, now);
    let selection = filter.select(&snapshot.findings, &sources.telemetry.findings);
    let html = Dashboard::new(&snapshot, &selection, &sources, now).render();
    html.map(Html).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}

async fn findings(State(sources): SourcesState, RawQuery(query): RawQuery) -> impl IntoResponse {
    let filter = FindingFilter::parse(query.as_deref());
    Json(filter.select(&sources.findings(), &sources.telemetry.findings).findings)
}

async fn traffic(State(sources): SourcesState) -> impl IntoResponse {
    Json(sources.traffic(SystemTime::now()))
}

async fn policy(State(sources): SourcesState) -> impl IntoResponse {
    Json(api::policy(&sources, SystemTime::now()))
}

/// Without a name, one upstream that answers is enough. Otherwise the outage of one server would
/// take every replica of the proxy, with all its other endpoints, out of the load balancer.
async fn readiness(State(sources): SourcesState, name: Option<Path<String>>) -> impl IntoResponse {
    let is_meant = |endpoint: &&Endpoint| {
        name.as_ref().is_none_or(|Path(name)| endpoint.name.as_deref() == Some(name))
    };
    let mut endpoints = sources.endpoints.iter().filter(is_meant).peekable();
    if endpoints.peek().is_none() {
        (StatusCode::NOT_FOUND, "no endpoint has this name\n")
    } else if sources.telemetry.health.draining.load(Relaxed) {
        (StatusCode::SERVICE_UNAVAILABLE, "shutting down\n")
    } else if !endpoints.any(Endpoint::is_up) {
        (StatusCode::SERVICE_UNAVAILABLE, "the upstream does not answer\n")
    } else {
        (StatusCode::OK, "ready\n")
    }
}

fn with_content_type<B>(
    content_type: &'static str,
    body: B,
) -> ([(HeaderName, &'static str); 1], B) {
    ([(header::CONTENT_TYPE, content_type)], body)
}
