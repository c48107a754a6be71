//! Controls access to everything but the health checks.

use std::{net::IpAddr, sync::Arc};

use arc_swap::ArcSwap;
use axum::{
    extract::{Request, State},
    http::{StatusCode, header, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use secrecy::{ExposeSecret, SecretString};
use subtle::ConstantTimeEq;

use crate::config::HttpConfig;

pub async fn check(
    State(config): State<Arc<ArcSwap<HttpConfig>>>,
    request: Request,
    next: Next,
) -> Response {
    let (config, headers) = (config.load_full(), request.headers());
    let text = |name| headers.get(name).map(|value| value.as_bytes());
    match &config.token {
        Some(token) if !text(header::AUTHORIZATION).is_some_and(has_token(token)) => {
            // A Basic challenge would open the browser's login dialog on each refresh of the page.
            let scheme = if headers.contains_key("x-requested-with") { "Bearer" } else { "Basic" };
            let challenge = [(header::WWW_AUTHENTICATE, format!(r#"{scheme} realm="respguard""#))];
            (StatusCode::UNAUTHORIZED, challenge, NEEDS_TOKEN).into_response()
        }
        None if !config.is_loopback() => (StatusCode::FORBIDDEN, NO_TOKEN_SET).into_response(),
        // Only this machine can connect, but a web page could reach it by DNS rebinding.
        None if !text(header::HOST).is_some_and(names_this_machine) => {
            (StatusCode::FORBIDDEN, FOREIGN_HOST).into_response()
        }
        _ => next.run(request).await,
    }
}

const NEEDS_TOKEN: &str = "Send the token as `Authorization: Bearer TOKEN`. \
    In a browser, give it as the password, with any user name.\n";
const FOREIGN_HOST: &str = "Use localhost or a loopback address as the host. \
    For another name, set RESPGUARD_HTTP_TOKEN, or `token` under [http].\n";
const NO_TOKEN_SET: &str = "This address is not a loopback address, so it needs a token. \
    Set `token` under [http], or set RESPGUARD_HTTP_TOKEN and restart.\n";

fn has_token(token: &SecretString) -> impl Fn(&[u8]) -> bool {
    |authorization| {
        offered_token(authorization)
            .is_some_and(|offered| offered.ct_eq(token.expose_secret().as_bytes()).into())
    }
}

fn offered_token(authorization: &[u8]) -> Option<Vec<u8>> {
    let (scheme, credentials) = std::str::from_utf8(authorization).ok()?.split_once(' ')?;
    match &*scheme.to_ascii_lowercase() {
        "bearer" => Some(credentials.trim_start().into()),
        "basic" => {
            let mut login = BASE64_STANDARD.decode(credentials.trim_start()).ok()?;
            Some(login.split_off(memchr::memchr(b':', &login)? + 1))
        }
        _ => None,
    }
}

fn names_this_machine(host: &[u8]) -> bool {
    Authority::try_from(host).is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost")
            || name.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
    })
}
