//! Simulated members: one HTTPS server on loopback with a path prefix per member. They store
//! applied objects, serve lists and watches, and report every workload as ready immediately. They
//! perform no validation or defaulting. Like kube-apiserver, they serve HTTP/2 and HTTP/1.1.

mod pods;
mod store;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use pennant::api::labels::CLUSTER_NAMESPACE;
use pennant::runtime::client::ApiRequest;
use pennant::sandbox::fleet::get_region;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};
use tokio::net::TcpSocket;
use tokio_rustls::TlsAcceptor;

use self::store::{ObjectFormat, SimulatedStore};
use crate::harness::{TestHub, block_on};
use crate::propagation::fleet::build_apply_closure;

type HttpResponse = Response<UnsyncBoxBody<Bytes, Infallible>>;

const AGGREGATED_DISCOVERY_ACCEPT: &str =
    "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,application/json";
const DISCOVERY_PATHS: [&str; 7] = [
    "/version",
    "/api",
    "/apis",
    "/api/v1",
    "/apis/apps/v1",
    "/apis/policy/v1",
    "/apis/rbac.authorization.k8s.io/v1",
];
const DISCOVERY_ETAG: &str = "\"unchanging\"";
/// The length of a ServiceAccount token, which every request repeats.
const TOKEN_BYTES: usize = 900;
/// The HTTP/2 settings of kube-apiserver.
const MAX_CONCURRENT_STREAMS: u32 = 100;
const STREAM_WINDOW_BYTES: u32 = 256 << 10;

pub struct SimulatedFleet {
    members: Vec<Mutex<SimulatedStore>>,
    /// Discovery documents copied from a real API server, by path.
    discovery_documents: HashMap<&'static str, Bytes>,
    pub apply_count: AtomicUsize,
    pub exec_count: AtomicUsize,
}

impl SimulatedFleet {
    /// Starts the members and joins them to `hub`.
    pub fn join_hub(hub: &TestHub, member_count: usize) -> Arc<Self> {
        let file_limit = getrlimit(Resource::Nofile);
        setrlimit(
            Resource::Nofile,
            Rlimit {
                current: file_limit.maximum,
                ..file_limit
            },
        )
        .unwrap();
        let fetch_document = |path| {
            let request = ApiRequest::get(path).with_accept(AGGREGATED_DISCOVERY_ACCEPT);
            (path, block_on(hub.client.send_request(request)).unwrap())
        };
        let simulation = Arc::new(Self {
            members: (0..member_count).map(|_| Mutex::default()).collect(),
            discovery_documents: DISCOVERY_PATHS.map(fetch_document).into(),
            apply_count: AtomicUsize::new(0),
            exec_count: AtomicUsize::new(0),
        });
        let (url, ca_bundle) = block_on(simulation.clone().start_server());

        let secret = json!({"namespace": CLUSTER_NAMESPACE, "name": "simulated"});
        let token: String = std::iter::repeat_with(fastrand::alphanumeric)
            .take(TOKEN_BYTES)
            .collect();
        let credentials = json!({"token": token, "caBundle": ca_bundle});
        hub.apply_objects(json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": secret,
            "stringData": credentials,
        }));
        let build_cluster = |index| {
            let metadata =
                json!({"name": format!("member{index}"), "labels": {"region": get_region(index)}});
            let spec = json!({"apiEndpoint": format!("{url}/{index}"), "secretRef": secret});
            json!({
                "apiVersion": "cluster.karmada.io/v1alpha1",
                "kind": "Cluster",
                "metadata": metadata,
                "spec": spec,
            })
        };
        build_apply_closure(vec![(hub, (0..member_count).map(build_cluster).collect())])();
        simulation
    }

    pub fn lock_member(&self, index: usize) -> MutexGuard<'_, SimulatedStore> {
        self.members[index].lock().unwrap()
    }

    /// Returns the server's URL and its certificate.
    async fn start_server(self: Arc<Self>) -> (String, String) {
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let certificate = rcgen::CertificateParams::new(["127.0.0.1".to_owned()])
            .unwrap()
            .self_signed(&key)
            .unwrap();
        let key = key.serialize_der().try_into().unwrap();
        #[allow(deprecated, reason = "kube brings ring, and one provider is enough")]
        let tls = rustls::ServerConfig::builder().with_no_client_auth();
        let mut tls = tls
            .with_single_cert(vec![certificate.der().clone()], key)
            .unwrap();
        tls.alpn_protocols = vec!["h2".into(), "http/1.1".into()];
        let tls = TlsAcceptor::from(Arc::new(tls));
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let listener = socket.listen(4096).unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                stream.set_nodelay(true).unwrap();
                let simulation = self.clone();
                let handshake = tls.accept(stream);
                let service = hyper::service::service_fn(move |request| {
                    simulation.clone().handle_request(request)
                });
                tokio::spawn(async move {
                    let stream = handshake.await.ok()?;
                    auto::Builder::new(TokioExecutor::new())
                        .http2()
                        .max_concurrent_streams(MAX_CONCURRENT_STREAMS)
                        .initial_stream_window_size(STREAM_WINDOW_BYTES)
                        .initial_connection_window_size(
                            STREAM_WINDOW_BYTES * MAX_CONCURRENT_STREAMS,
                        )
                        .serve_connection_with_upgrades(TokioIo::new(stream), service)
                        .await
                        .ok()
                });
            }
        });
        (url, certificate.pem())
    }

    async fn handle_request(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<HttpResponse, hyper::Error> {
        let uri = request.uri().clone();
        let (member, path) = uri.path()[1..].split_at(uri.path()[1..].find('/').unwrap());
        let member = member.parse().unwrap();
        if let Some(document) = self
            .discovery_documents
            .get(path)
            .cloned()
            .or((path == "/readyz").then(Bytes::new))
        {
            let is_cached = request.headers().contains_key(header::IF_NONE_MATCH);
            let mut response = if is_cached {
                build_response(StatusCode::NOT_MODIFIED, "")
            } else {
                build_response(StatusCode::OK, document)
            };
            if let ("/api" | "/apis", Some((content_type, _))) =
                (path, AGGREGATED_DISCOVERY_ACCEPT.split_once(','))
            {
                response
                    .headers_mut()
                    .insert(header::CONTENT_TYPE, content_type.parse().unwrap());
            }
            response
                .headers_mut()
                .insert(header::ETAG, DISCOVERY_ETAG.parse().unwrap());
            return Ok(response);
        }
        if let Some(rest) = path.strip_prefix("/apis/metrics.k8s.io/v1beta1/namespaces/") {
            let namespace = rest.trim_end_matches("/pods");
            let metrics = self.lock_member(member).list_objects(
                "podmetrics",
                namespace,
                "",
                ("", ""),
                ObjectFormat::Full,
            );
            return Ok(build_response(StatusCode::OK, metrics));
        }
        // The hub lists HorizontalPodAutoscalers, at v2, before it changes a replica count.
        let (_, resource_path) = (path.split_once("/v1/").or(path.split_once("/v2/"))).unwrap();
        let segments: Vec<&str> = resource_path.split('/').collect();
        let (namespace, plural, name) = match segments[..] {
            ["namespaces", namespace, "pods", pod, "exec" | "attach"] => {
                self.exec_count.fetch_add(1, Ordering::Relaxed);
                return Ok(pods::handle_exec(
                    &self.lock_member(member),
                    namespace,
                    pod,
                    request,
                ));
            }
            ["namespaces", namespace, plural, ref name @ ..] => (namespace, plural, name.first()),
            _ => ("", segments[0], segments.get(1)),
        };
        let (head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let query: HashMap<_, _> =
            form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).collect();
        let param = |name: &str| query.get(name).map_or("", |value| value);
        let accept = head
            .headers
            .get(header::ACCEPT)
            .map_or("", |value| value.to_str().unwrap());
        let format = if accept.contains("as=PartialObjectMetadata") {
            ObjectFormat::MetadataOnly
        } else {
            ObjectFormat::Full
        };
        let mut store = self.lock_member(member);
        let response_body = match (head.method, name) {
            (Method::POST, _) => Some(body),
            (Method::PATCH, Some(name))
                if head.headers[header::CONTENT_TYPE] == "application/apply-patch+yaml" =>
            {
                let object = serde_json::from_slice(&body).unwrap();
                if store.has_version_conflict(plural, &object) {
                    return Ok(build_response(StatusCode::CONFLICT, ""));
                }
                self.apply_count.fetch_add(1, Ordering::Relaxed);
                apply_object(&mut store, plural, object);
                store.format_object(plural, namespace, name, format)
            }
            (Method::PATCH, Some(name)) => {
                store
                    .get_object(plural, namespace, name)
                    .and_then(|mut object| {
                        json_patch::merge(&mut object, &serde_json::from_slice(&body).unwrap());
                        store.put_object(plural, object);
                        store.format_object(plural, namespace, name, format)
                    })
            }
            (Method::GET, Some(name)) => store.format_object(plural, namespace, name, format),
            (Method::GET, None) if param("watch").is_empty() => Some(store.list_objects(
                plural,
                namespace,
                param("labelSelector"),
                (param("continue"), param("limit")),
                format,
            )),
            (Method::GET, None) => {
                let version = param("resourceVersion").parse().unwrap_or_default();
                if version > store.resource_version() {
                    let message = r#"{"message":"Too large resource version"}"#;
                    return Ok(build_response(StatusCode::GATEWAY_TIMEOUT, message));
                }
                let timeout = tokio::time::sleep(Duration::from_secs(
                    param("timeoutSeconds").parse().unwrap(),
                ));
                let events = store
                    .watch_objects(plural, version, format)
                    .take_until(timeout);
                return Ok(Response::new(
                    StreamBody::new(events.map(|event| Ok(Frame::data(event)))).boxed_unsync(),
                ));
            }
            (method, _) => panic!("{method} {uri} is not simulated"),
        };
        Ok(response_body.map_or_else(
            || build_response(StatusCode::NOT_FOUND, ""),
            |body| build_response(StatusCode::OK, body),
        ))
    }
}

fn build_response(status: StatusCode, body: impl Into<Bytes>) -> HttpResponse {
    Response::builder()
        .status(status)
        .body(Full::new(body.into()).boxed_unsync())
        .unwrap()
}

/// Stores `object` with managed fields, and with the status of a ready workload.
fn apply_object(store: &mut SimulatedStore, plural: &str, mut object: Value) {
    let managers = json!([{
        "manager": "pennant",
        "operation": "Apply",
        "fieldsV1": build_managed_fields(&object),
    }]);
    object["metadata"]["generation"] = 1.into();
    object["metadata"]["managedFields"] = managers;
    if let Some(count) = object["spec"]["replicas"].as_i64() {
        let counters = [
            "replicas",
            "updatedReplicas",
            "readyReplicas",
            "availableReplicas",
        ]
        .map(|name| (name, count));
        object["status"] = counters
            .into_iter()
            .chain([("observedGeneration", 1)])
            .collect();
    }
    if plural == "statefulsets" {
        pods::create_pods(store, &mut object);
    }
    store.put_object(plural, object);
}

/// Builds the `fieldsV1` set for `value`, assuming that lists of named items are keyed by name.
fn build_managed_fields(value: &Value) -> Value {
    match value {
        Value::Object(map) => map
            .iter()
            .map(|(key, child)| (format!("f:{key}"), build_managed_fields(child)))
            .collect(),
        Value::Array(items) => {
            let named_items = items.iter().filter(|item| item["name"].is_string());
            named_items
                .map(|item| {
                    (
                        format!(r#"k:{{"name":{}}}"#, item["name"]),
                        build_managed_fields(item),
                    )
                })
                .collect()
        }
        _ => json!({}),
    }
}
