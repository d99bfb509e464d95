//! Authenticates the browser, and rejects requests that another site could have caused.
//!
//! A browser sends a cookie to every port of its host, but only below the cookie's path. The pages
//! are therefore below a random base path, which only the response to a sign-in reveals.

use std::sync::{Arc, Mutex};

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{Html, IntoResponse, Response};
use http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header};
use sha2::{Digest, Sha256};

use super::cache::lock_mutex;
use super::templates::read_asset;
use crate::runtime::stderr::print_stderr;

const RESPONSE_HEADERS: [(&str, &str); 7] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
         connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    ("cache-control", "no-store"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
];
const TOKEN_BYTES: usize = 32;
/// `static/session.js` has the same length.
const BASE_PATH_DIGITS: usize = 24;

/// The prefix of every page's path, such as `/3fa9`. An extension of each authenticated request.
#[derive(Clone, Default)]
pub(super) struct BasePath(pub(super) String);

pub(super) struct RequestGuard {
    port: u16,
    /// Replaced on each use.
    sign_in_token: Mutex<String>,
    session_id: String,
    base_path: String,
}

#[derive(Debug, PartialEq)]
enum Decision {
    /// Serve this URI, which is the requested one without the base path.
    Allow(Uri),
    /// Set the session cookie, and redirect to the URL below the base path.
    SignIn,
    RequireSignIn,
    Forbid(&'static str),
}

fn generate_token() -> Result<String, getrandom::Error> {
    let mut bytes = [0; TOKEN_BYTES];
    getrandom::fill(&mut bytes)?;
    Ok(hex::encode(bytes))
}

/// Compares digests, so that the duration reveals nothing about `expected`.
fn is_equal_token(actual: &str, expected: &str) -> bool {
    Sha256::digest(actual) == Sha256::digest(expected)
}

fn iter_query_params(uri: &Uri) -> form_urlencoded::Parse<'_> {
    form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes())
}

impl RequestGuard {
    pub(super) fn new(port: u16) -> Result<Self, getrandom::Error> {
        Ok(Self {
            port,
            sign_in_token: Mutex::new(generate_token()?),
            session_id: generate_token()?,
            base_path: format!("/{}", &generate_token()?[..BASE_PATH_DIGITS]),
        })
    }

    pub(super) fn format_sign_in_url(&self) -> String {
        format!(
            "http://127.0.0.1:{}/?token={}",
            self.port,
            lock_mutex(&self.sign_in_token)
        )
    }

    fn format_cookie(&self) -> String {
        format!("pennant={}", self.session_id)
    }

    /// Returns `uri` without the base path, or `None` if it is not below the base path.
    fn strip_base_path(&self, uri: &Uri) -> Option<Uri> {
        let target = uri.path_and_query()?.as_str();
        let (prefix, rest) = target.split_at_checked(self.base_path.len())?;
        if is_equal_token(prefix, &self.base_path) && rest.starts_with('/') {
            Uri::builder().path_and_query(rest).build().ok()
        } else {
            None
        }
    }

    /// Rejects the name of a site that resolves to loopback, as in DNS rebinding.
    fn is_own_host(&self, host: &str) -> bool {
        let (name, port) = host.split_once(':').unwrap_or((host, "80"));
        matches!(name, "127.0.0.1" | "localhost") && port == self.port.to_string()
    }

    /// Whether `token` is the current one, which is then replaced.
    fn redeem_token(&self, token: &str) -> bool {
        let mut current = lock_mutex(&self.sign_in_token);
        is_equal_token(token, &current) && generate_token().map(|next| *current = next).is_ok()
    }

    fn check_request(&self, method: &Method, uri: &Uri, headers: &HeaderMap) -> Decision {
        let get_header = |name: &str| {
            headers
                .get(name)
                .map(|value| value.to_str().unwrap_or_default())
        };
        let host = get_header("host").unwrap_or_default();
        if !self.is_own_host(host) {
            return Decision::Forbid(
                "The Host header must be 127.0.0.1 or localhost, with the port of `pennant ui`.",
            );
        }
        let is_read = matches!(*method, Method::GET | Method::HEAD);
        let is_own_origin =
            get_header("origin").map_or(is_read, |origin| origin == format!("http://{host}"));
        let is_embedded = matches!(
            get_header("sec-fetch-site"),
            Some("cross-site" | "same-site")
        ) && get_header("sec-fetch-dest") != Some("document");
        if !is_own_origin || is_embedded {
            return Decision::Forbid("The Origin of the request is not this server.");
        }
        // The sign-in page needs the static files, which have no data.
        if is_read && is_static_file(uri) {
            return Decision::Allow(uri.clone());
        }
        let cookies = headers
            .get_all(header::COOKIE)
            .iter()
            .filter_map(|value| value.to_str().ok());
        let expected_cookie = self.format_cookie();
        let has_session = cookies
            .flat_map(|list| list.split(';'))
            .any(|cookie| is_equal_token(cookie.trim(), &expected_cookie));
        if has_session && let Some(page_uri) = self.strip_base_path(uri) {
            return Decision::Allow(page_uri);
        }
        match iter_query_params(uri).find(|(name, _)| name == "token") {
            Some((_, token)) if *method == Method::GET && self.redeem_token(&token) => {
                Decision::SignIn
            }
            _ => Decision::RequireSignIn,
        }
    }
}

/// Whether the route `/static/{name}` handles `uri`. A longer path would reach the page handler.
fn is_static_file(uri: &Uri) -> bool {
    uri.path()
        .strip_prefix("/static/")
        .is_some_and(|name| !name.is_empty() && !name.contains('/'))
}

/// Returns `uri` without its token, as a path that cannot name another host.
fn format_redirect_target(uri: &Uri) -> String {
    let params = iter_query_params(uri).filter(|(name, _)| name != "token");
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(params)
        .finish();
    let target = format!("/{}?{query}", uri.path().trim_start_matches(['/', '\\']));
    target.trim_end_matches('?').to_owned()
}

/// The middleware of every route.
pub(super) async fn guard_request(
    State(guard): State<Arc<RequestGuard>>,
    mut request: Request,
    next: Next,
) -> Response {
    let decision = guard.check_request(request.method(), request.uri(), request.headers());
    let mut response = match decision {
        Decision::Allow(uri) => {
            *request.uri_mut() = uri;
            request
                .extensions_mut()
                .insert(BasePath(guard.base_path.clone()));
            next.run(request).await
        }
        Decision::SignIn => {
            let next_url = guard.format_sign_in_url();
            print_stderr!("A browser signed in. The URL for another one: {next_url}");
            let base_path = &guard.base_path;
            let cookie = format!(
                "{}; Path={base_path}/; HttpOnly; SameSite=Strict",
                guard.format_cookie()
            );
            let uri = guard.strip_base_path(request.uri());
            let target = format_redirect_target(uri.as_ref().unwrap_or(request.uri()));
            let headers = [
                (header::SET_COOKIE, cookie),
                (header::LOCATION, format!("{base_path}{target}")),
            ];
            (StatusCode::SEE_OTHER, headers).into_response()
        }
        Decision::RequireSignIn => {
            let html = read_asset("sign_in.html").unwrap_or_default();
            (StatusCode::UNAUTHORIZED, Html(html)).into_response()
        }
        Decision::Forbid(message) => (StatusCode::FORBIDDEN, message).into_response(),
    };
    for (name, value) in RESPONSE_HEADERS {
        response
            .headers_mut()
            .insert(name, HeaderValue::from_static(value));
    }
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: (&str, &str) = ("host", "127.0.0.1:7000");

    fn get_status(
        guard: &RequestGuard,
        method: Method,
        uri: &str,
        headers: &[(&'static str, &str)],
    ) -> u16 {
        let headers: HeaderMap = headers
            .iter()
            .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
            .collect();
        match guard.check_request(&method, &uri.parse().unwrap(), &headers) {
            Decision::Allow(_) => 200,
            Decision::SignIn => 303,
            Decision::RequireSignIn => 401,
            Decision::Forbid(_) => 403,
        }
    }

    #[test]
    fn token_signs_in_once() {
        let guard = RequestGuard::new(7000).unwrap();
        let url = guard.format_sign_in_url();
        assert_eq!(get_status(&guard, Method::GET, "/?token=", &[HOST]), 401);
        assert_eq!(get_status(&guard, Method::GET, &url, &[HOST]), 303);
        assert_eq!(get_status(&guard, Method::GET, &url, &[HOST]), 401);
        assert_eq!(
            get_status(&guard, Method::GET, &guard.format_sign_in_url(), &[HOST]),
            303
        );
    }

    #[test]
    fn request_needs_the_session_cookie() {
        let guard = RequestGuard::new(7000).unwrap();
        let cookies = format!("other=1; {}", guard.format_cookie());
        let path = format!("{}/", guard.base_path);
        for (cookie, expected) in [("", 401), ("pennant=", 401), (cookies.as_str(), 200)] {
            assert_eq!(
                get_status(&guard, Method::GET, &path, &[HOST, ("cookie", cookie)]),
                expected
            );
        }
    }

    #[test]
    fn request_needs_the_base_path() {
        let guard = RequestGuard::new(7000).unwrap();
        assert!(!guard.format_sign_in_url().contains(&guard.base_path));
        let headers = [HOST, ("cookie", &guard.format_cookie())];
        let other_path = format!("{}/", RequestGuard::new(7000).unwrap().base_path);
        for path in ["/", &other_path, &format!("{}0/", guard.base_path)] {
            assert_eq!(get_status(&guard, Method::GET, path, &headers), 401);
        }
        let uri = format!("{}/workloads?q=a", guard.base_path);
        let stripped_uri = guard.strip_base_path(&uri.parse().unwrap());
        assert_eq!(stripped_uri.unwrap(), "/workloads?q=a");
    }

    #[test]
    fn only_static_files_need_no_session() {
        let guard = RequestGuard::new(7000).unwrap();
        for (path, expected) in [
            ("/static/app.css", 200),
            ("/static/", 401),
            ("/static/app.css/", 401),
            ("/static/../workloads", 401),
        ] {
            let status = get_status(&guard, Method::GET, path, &[HOST]);
            assert_eq!(status, expected, "{path}");
        }
    }

    #[test]
    fn request_needs_a_loopback_host() {
        let guard = RequestGuard::new(7000).unwrap();
        let cookie = guard.format_cookie();
        for (host, expected) in [
            ("localhost:7000", 200),
            ("example.test:7000", 403),
            ("127.0.0.1.example.test:7000", 403),
            ("127.0.0.1:7001", 403),
            ("127.0.0.1", 403),
        ] {
            assert_eq!(
                get_status(
                    &guard,
                    Method::GET,
                    &format!("{}/", guard.base_path),
                    &[("host", host), ("cookie", &cookie)]
                ),
                expected,
                "{host}"
            );
        }
    }

    #[test]
    fn request_from_another_origin_is_rejected() {
        let guard = RequestGuard::new(7000).unwrap();
        let cookie = guard.format_cookie();
        for (method, header, expected) in [
            (Method::POST, ("origin", "http://127.0.0.1:7000"), 200),
            (Method::POST, ("origin", "http://127.0.0.1:7001"), 403),
            (Method::POST, ("origin", "null"), 403),
            (Method::POST, ("accept", "*/*"), 403),
            (Method::GET, ("origin", "http://example.test"), 403),
            (Method::GET, ("sec-fetch-site", "same-site"), 403),
        ] {
            assert_eq!(
                get_status(
                    &guard,
                    method,
                    &format!("{}/", guard.base_path),
                    &[HOST, ("cookie", &cookie), header]
                ),
                expected,
                "{header:?}"
            );
        }
    }

    #[test]
    fn redirect_target_has_no_token_and_no_host() {
        for (uri, expected) in [
            ("/?token=a", "/"),
            ("/workloads?q=a+b&token=a", "/workloads?q=a+b"),
            ("//example.test/?token=a", "/example.test/"),
        ] {
            assert_eq!(format_redirect_target(&uri.parse().unwrap()), expected);
        }
    }
}
