//! The pods of a simulated StatefulSet. Pod 0 reports the role primary, and the others secondary.

use futures::SinkExt;
use http::{Request, StatusCode, header};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use pennant::api::object::{ObjectExt, as_items};
use serde_json::{Value, json};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role};

use super::store::SimulatedStore;
use super::{HttpResponse, build_response};

const REVISION: &str = "first";

pub fn create_pods(store: &mut SimulatedStore, stateful_set: &mut Value) {
    for field in ["currentRevision", "updateRevision"] {
        stateful_set["status"][field] = REVISION.into();
    }
    for ordinal in 0..stateful_set["spec"]["replicas"].as_i64().unwrap() {
        let mut pod = stateful_set["spec"]["template"].clone();
        pod["apiVersion"] = "v1".into();
        pod["kind"] = "Pod".into();
        let metadata = &mut pod["metadata"];
        metadata["name"] = format!("{}-{ordinal}", stateful_set.name()).into();
        metadata["namespace"] = stateful_set.namespace().into();
        metadata["labels"]["controller-revision-hash"] = REVISION.into();
        let running = json!({"running": {"startedAt": "2020-01-01T00:00:00Z"}});
        pod["status"] = json!({
            "conditions": [{"type": "Ready", "status": "True"}],
            "containerStatuses": [{"name": pod["spec"]["containers"][0]["name"], "state": running}],
        });
        store.put_object("pods", pod);
    }
}

/// Returns the output of `command`: the mounted files for `cat`, otherwise the pod's role.
fn simulate_command_output(
    store: &SimulatedStore,
    namespace: &str,
    name: &str,
    command: &[String],
) -> String {
    if command.first().is_none_or(|program| program != "cat") {
        let role = if name.ends_with("-0") {
            "primary"
        } else {
            "secondary"
        };
        return role.into();
    }
    let pod = store.get_object("pods", namespace, name).unwrap();
    let read_file = |path: &String| {
        let (directory, file) = path.rsplit_once('/')?;
        let mut mounts = as_items(&pod["spec"]["containers"][0]["volumeMounts"]).iter();
        let mount = mounts.find(|mount| mount["mountPath"] == directory)?;
        let volume = as_items(&pod["spec"]["volumes"])
            .iter()
            .find(|volume| volume["name"] == mount["name"])?;
        let source = store.get_object(
            "configmaps",
            namespace,
            volume["configMap"]["name"].as_str()?,
        )?;
        source["data"][file].as_str().map(str::to_owned)
    };
    command[1..]
        .iter()
        .map(|path| read_file(path).unwrap())
        .collect()
}

/// Serves an exec request with the Kubernetes WebSocket protocol.
pub fn handle_exec(
    store: &SimulatedStore,
    namespace: &str,
    pod: &str,
    request: Request<Incoming>,
) -> HttpResponse {
    let query = form_urlencoded::parse(request.uri().query().unwrap().as_bytes());
    let command: Vec<_> = query
        .filter(|(name, _)| name == "command")
        .map(|(_, argument)| argument.into_owned())
        .collect();
    let output = format!(
        "\u{1}{}",
        simulate_command_output(store, namespace, pod, &command)
    );
    let accept = derive_accept_key(request.headers()[header::SEC_WEBSOCKET_KEY].as_bytes());
    tokio::spawn(async move {
        let stream = TokioIo::new(hyper::upgrade::on(request).await.ok()?);
        let mut socket = WebSocketStream::from_raw_socket(stream, Role::Server, None).await;
        for frame in [output, "\u{3}{\"status\":\"Success\"}".into()] {
            socket.send(Message::binary(frame)).await.ok()?;
        }
        socket
            .close(Some(CloseFrame {
                code: CloseCode::Normal,
                reason: "".into(),
            }))
            .await
            .ok()
    });
    let mut response = build_response(StatusCode::SWITCHING_PROTOCOLS, "");
    let headers = [
        (header::UPGRADE, "websocket"),
        (header::CONNECTION, "Upgrade"),
        (header::SEC_WEBSOCKET_ACCEPT, &accept),
        (header::SEC_WEBSOCKET_PROTOCOL, "v5.channel.k8s.io"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, value.parse().unwrap())));
    response
}
