//! The read-only HTTP endpoint: health checks, metrics, the dashboard and its data as JSON.

mod access;
mod api;
mod chart;
mod dashboard;
mod prometheus;
mod server;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::SystemTime,
};

use arc_swap::ArcSwap;
use askama::Template;
use axum::{
    Json, Router,
    extract::State,
    http::{HeaderName, StatusCode, header},
    middleware,
    response::{Html, IntoResponse, Response},
    routing::get,
};
use tokio::net::TcpListener;

use self::{access::Access, api::Snapshot, dashboard::Dashboard};
use crate::{audit::Audit, config::HttpConfig, guard::Policy, observe::Telemetry, report::page};

/// What the endpoint shows.
pub struct Sources {
    pub telemetry: Telemetry,
    pub audit: Option<Arc<Audit>>,
    /// At least one.
    pub endpoints: Vec<Endpoint>,
}

/// One listening address and the server behind it.
pub struct Endpoint {
    pub name: Option<Arc<str>>,
    pub listen: String,
    pub upstream: String,
    pub policy: Arc<ArcSwap<Policy>>,
    /// The upstream answered when it was last asked.
    pub upstream_up: Arc<AtomicBool>,
}

impl Sources {
    /// How many audit records could not be written.
    fn audit_lost(&self) -> u64 {
        self.audit.as_ref().map_or(0, |audit| audit.lost())
    }
}

/// Serves until the future is dropped.
pub async fn serve(listener: TcpListener, config: HttpConfig, sources: Sources) {
    sources.telemetry.traffic.enable_checks();
    let router = Router::new()
        .route("/", get(front_page))
        .route("/style.css", get(typed("text/css; charset=utf-8", page::STYLE)))
        .route("/live.js", get(typed("text/javascript; charset=utf-8", dashboard::SCRIPT)))
        .route("/logo.svg", get(typed("image/svg+xml", page::LOGO)))
        .route("/metrics", get(scrape))
        .route("/api/", get(async |State(all): Shared| Json(Snapshot::of(&all, SystemTime::now()))))
        .route("/api/status", get(async |State(all): Shared| Json(api::status(&all))))
        .route(
            "/api/findings",
            get(async |State(all): Shared| Json(all.telemetry.findings.snapshot())),
        )
        .route("/api/traffic", get(traffic))
        .route(
            "/api/policy",
            get(async |State(all): Shared| Json(api::policy(&all.endpoints[0].policy.load()))),
        )
        .fallback((StatusCode::NOT_FOUND, "Try /, /api/, /metrics, /healthz or /readyz.\n"))
        .layer(middleware::from_fn_with_state(Access::new(config), access::check))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(readiness))
        .layer(middleware::map_response(async |response: Response| (HEADERS, response)))
        .with_state(Arc::new(sources));
    server::run(listener, router).await;
}

type Shared = State<Arc<Sources>>;

const HEADERS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
         connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
];

async fn front_page(State(sources): Shared) -> Result<Html<String>, StatusCode> {
    let now = SystemTime::now();
    let html = Dashboard::new(&Snapshot::of(&sources, now), now).render();
    html.map(Html).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}

async fn scrape(State(sources): Shared) -> impl IntoResponse {
    typed("text/plain; version=0.0.4; charset=utf-8", prometheus::render(&sources))
}

async fn traffic(State(sources): Shared) -> impl IntoResponse {
    Json(sources.telemetry.traffic.overview(SystemTime::now()))
}

async fn readiness(State(sources): Shared) -> impl IntoResponse {
    if sources.telemetry.health.draining.load(Relaxed) {
        (StatusCode::SERVICE_UNAVAILABLE, "shutting down\n")
    } else if !sources.endpoints[0].upstream_up.load(Relaxed) {
        (StatusCode::SERVICE_UNAVAILABLE, "the upstream does not answer\n")
    } else {
        (StatusCode::OK, "ready\n")
    }
}

fn typed<B>(content_type: &'static str, body: B) -> ([(HeaderName, &'static str); 1], B) {
    ([(header::CONTENT_TYPE, content_type)], body)
}
