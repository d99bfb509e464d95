//! The headers that every request of a client has: credentials and impersonation.

use std::future::ready;

use futures::FutureExt;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, header};
use kube::client::{Body, ConfigExt};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceBuilder, ServiceExt};

use crate::runtime::client::Error;

const USER_AGENT: HeaderValue =
    HeaderValue::from_static(concat!("pennant/", env!("CARGO_PKG_VERSION")));
/// Accept, Content-Type, Content-Length and User-Agent.
const REQUEST_HEADER_COUNT: usize = 4;

pub(super) enum CommonHeaders {
    Static(Box<[(HeaderName, HeaderValue)]>),
    /// Refreshes a token from a file, a credential plugin or an OIDC provider.
    Refreshable(BoxCloneSyncService<Request<Body>, Response<HeaderMap>, BoxError>),
}

impl CommonHeaders {
    /// kube exposes credentials only as middleware, so it wraps a service that returns the headers.
    pub(super) fn new(config: &kube::Config) -> Result<Self, kube::Error> {
        let echo_headers = |request: Request<Body>| {
            ready(Ok::<_, BoxError>(Response::new(
                request.into_parts().0.headers,
            )))
        };
        let service = ServiceBuilder::new()
            .option_layer(config.auth_layer()?)
            .layer(config.extra_headers_layer()?)
            .service_fn(echo_headers);
        let user = &config.auth_info;
        let is_refreshable =
            user.auth_provider.is_some() || user.token_file.is_some() || user.exec.is_some();
        let service = BoxCloneSyncService::new(service);
        if !is_refreshable
            && let Some(Ok(response)) = service
                .clone()
                .oneshot(Request::new(Body::empty()))
                .now_or_never()
        {
            let headers = response.body().iter();
            let headers = headers.map(|(name, value)| (name.clone(), value.clone()));
            return Ok(Self::Static(headers.collect()));
        }
        Ok(Self::Refreshable(service))
    }

    pub(super) async fn build_headers(&self) -> Result<HeaderMap, Error> {
        let mut headers = match self {
            Self::Static(entries) => {
                let mut headers = HeaderMap::with_capacity(entries.len() + REQUEST_HEADER_COUNT);
                for (name, value) in entries {
                    headers.append(name, value.clone());
                }
                headers
            }
            Self::Refreshable(service) => {
                let response = service.clone().oneshot(Request::new(Body::empty())).boxed();
                response
                    .await
                    .map_err(|error| Error::from_transport_error(&*error))?
                    .into_body()
            }
        };
        headers.insert(header::USER_AGENT, USER_AGENT);
        Ok(headers)
    }
}
