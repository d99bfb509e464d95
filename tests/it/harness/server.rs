//! A real etcd and kube-apiserver, with the request helpers that tests use.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use pennant::api::object::{ObjectExt, get_api_group};
use pennant::runtime::client;
use pennant::runtime::client::{ApiRequest, Client, ListQuery, ServedResource, WatcherEvent};
use pennant::sandbox::cluster::{LocalCluster, LocalClusterRole, ReservedPort};
use pennant::sandbox::executables::Executable;
use pennant::sandbox::node;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use super::{
    BackgroundProcess, CommandOutput, CommandRunner, RUNTIME, WAIT_TIMEOUT, block_on,
    build_pennant_command, build_tool_command, create_temp_directory, generate_unique_name,
    wait_until,
};

/// Objects to apply: YAML text with any number of documents, or JSON values.
pub trait IntoManifests {
    fn into_objects(self) -> Vec<Value>;
}

impl IntoManifests for &str {
    fn into_objects(self) -> Vec<Value> {
        let documents = pennant::manifest::parse_manifests("test", self)
            .unwrap_or_else(|error| panic!("{error}\n{self}"));
        documents
            .into_iter()
            .map(|document| document.object)
            .collect()
    }
}

impl IntoManifests for &String {
    fn into_objects(self) -> Vec<Value> {
        self.as_str().into_objects()
    }
}

impl IntoManifests for String {
    fn into_objects(self) -> Vec<Value> {
        self.as_str().into_objects()
    }
}

impl IntoManifests for Value {
    fn into_objects(self) -> Vec<Value> {
        vec![self]
    }
}

impl IntoManifests for &Value {
    fn into_objects(self) -> Vec<Value> {
        vec![self.clone()]
    }
}

impl IntoManifests for Vec<Value> {
    fn into_objects(self) -> Vec<Value> {
        self
    }
}

/// An API server that is killed when this value is dropped.
///
/// A `kind` argument is `Kind` or `Kind.group`; `Cluster` means `Cluster.cluster.karmada.io`. An
/// empty `namespace` denotes a cluster-scoped object or, in a list request, all namespaces.
pub struct TestServer {
    pub cluster: LocalCluster,
    pub client: Client,
    port: ReservedPort,
    etcd: Mutex<Option<BackgroundProcess>>,
    api_server: Mutex<Option<BackgroundProcess>>,
    controller_manager: Mutex<Option<BackgroundProcess>>,
    node_task: Option<JoinHandle<()>>,
    resources: Mutex<Vec<ServedResource>>,
}

impl TestServer {
    /// Starts an API server configured as a hub, without CRDs or controllers.
    pub fn start_hub() -> Self {
        Self::start_with_role("hub", LocalClusterRole::Hub)
    }

    /// Starts a private member without controllers.
    pub fn start_member(name: &str) -> Self {
        Self::start_with_role(name, LocalClusterRole::BareMember)
    }

    /// Starts a private member with the controller manager and a simulated node. Pods become
    /// ready unless the readiness annotation of [`node`] is `false`.
    pub fn start_member_with_node(name: &str) -> Self {
        let mut server = Self::start_with_role(name, LocalClusterRole::SimulatedMember);
        server.start_controller_manager();
        server.node_task = Some(RUNTIME.spawn(node::run_simulated_node(server.client.clone())));
        server.wait_for_object("ServiceAccount", "default", "default", |_| true);
        server
    }

    fn start_with_role(name: &str, role: LocalClusterRole) -> Self {
        let cluster = LocalCluster::new(name, create_temp_directory(name), role).unwrap();
        let server = Self {
            port: cluster.reserve_port().unwrap(),
            client: block_on(cluster.create_client()).unwrap(),
            etcd: Mutex::default(),
            api_server: Mutex::default(),
            controller_manager: Mutex::default(),
            node_task: None,
            resources: Mutex::default(),
            cluster,
        };
        server.restore_snapshot(None);
        server
    }

    /// Saves an etcd snapshot and returns its path.
    pub fn save_snapshot(&self) -> PathBuf {
        let file = create_temp_directory("backup").join("snapshot.db");
        self.build_etcdctl_command()
            .args(["--endpoints=unix://etcd.socket:0", "snapshot", "save"])
            .arg(&file)
            .run_to_completion()
            .expect_success();
        file
    }

    /// Restarts the server from `snapshot`, or with an empty database if it is `None`.
    pub fn restore_snapshot(&self, snapshot: Option<&Path>) {
        self.stop_api_server();
        let mut etcd = self.etcd.lock().unwrap();
        if etcd.take().is_some() {
            std::fs::remove_dir_all(self.cluster.directory.join("etcd")).unwrap();
        }
        if let Some(file) = snapshot {
            self.build_etcdctl_command()
                .args(["snapshot", "restore", "--data-dir=etcd"])
                .arg(file)
                .run_to_completion()
                .expect_success();
        }
        *etcd = Some(BackgroundProcess::spawn_command(
            self.cluster
                .build_etcd_command()
                .unwrap()
                .arg("--unsafe-no-fsync"),
            &self.cluster.directory.join("etcd.log"),
        ));
        self.restart_api_server();
    }

    fn build_etcdctl_command(&self) -> Command {
        let mut command = build_tool_command(Executable::Etcdctl);
        command.current_dir(&self.cluster.directory);
        command
    }

    /// Starts the controller manager. On a hub, it runs only namespace deletion and garbage
    /// collection.
    pub fn start_controller_manager(&self) {
        let log_path = self.cluster.directory.join("controllers.log");
        *self.controller_manager.lock().unwrap() = Some(BackgroundProcess::spawn_command(
            &mut self.cluster.build_controller_manager_command().unwrap(),
            &log_path,
        ));
    }

    /// Kills the API server. Its port refuses connections, and its etcd data is kept.
    pub fn stop_api_server(&self) {
        *self.api_server.lock().unwrap() = None;
    }

    /// Restarts the API server with the same port and data, and waits until it is ready.
    pub fn restart_api_server(&self) {
        self.stop_api_server();
        let mut command = self.cluster.build_api_server_command(&self.port).unwrap();
        // Go's garbage collector accounts for a large share of the CPU time at startup.
        command.env("GOGC", "400");
        let mut api_server = BackgroundProcess::spawn_command(
            &mut command,
            &self.cluster.directory.join("api-server.log"),
        );
        wait_until("the API server is ready", || {
            api_server.assert_running();
            self.send_request(ApiRequest::get("/readyz"))
                .and_then(|_| self.send_request(ApiRequest::get("/api/v1/namespaces/default")))
        });
        *self.api_server.lock().unwrap() = Some(api_server);
    }

    /// Suspends the API server with SIGSTOP: connections succeed but get no response.
    pub fn suspend_api_server(&self) {
        self.api_server
            .lock()
            .unwrap()
            .as_mut()
            .unwrap()
            .send_signal(Signal::STOP);
    }

    pub fn resume_api_server(&self) {
        self.api_server
            .lock()
            .unwrap()
            .as_mut()
            .unwrap()
            .send_signal(Signal::CONT);
    }

    /// Returns the CPU time of the API server and etcd since they last started. Linux only.
    pub fn read_server_cpu_seconds(&self) -> Option<f64> {
        [&self.api_server, &self.etcd]
            .into_iter()
            .map(|process| process.lock().unwrap().as_ref()?.read_cpu_seconds())
            .sum()
    }

    pub fn name(&self) -> &str {
        &self.cluster.name
    }

    pub fn port(&self) -> u16 {
        self.port.number()
    }

    pub fn format_url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port())
    }

    /// Returns the path of the administrator's kubeconfig.
    pub fn get_kubeconfig_path(&self) -> String {
        self.cluster
            .get_kubeconfig_path()
            .to_str()
            .unwrap()
            .to_owned()
    }

    /// Writes the administrator's kubeconfig with `url` as the server, and returns its path.
    pub fn write_kubeconfig_for_url(&self, url: &str) -> String {
        let file = create_temp_directory("proxied").join("kubeconfig");
        std::fs::write(
            &file,
            std::fs::read_to_string(self.get_kubeconfig_path())
                .unwrap()
                .replace(&self.format_url(), url),
        )
        .unwrap();
        file.to_str().unwrap().to_owned()
    }

    /// Sends `request`. A response body that is not JSON is returned as a JSON string.
    pub fn send_request(&self, request: ApiRequest) -> Result<Value, client::Error> {
        let body = block_on(self.client.send_request(request.with_timeout(WAIT_TIMEOUT)))?;
        Ok(client::parse_response(&body).unwrap_or_else(|_| String::from_utf8_lossy(&body).into()))
    }

    /// Finds the first resource that matches `predicate`. Runs discovery on a cache miss.
    fn find_resource(&self, predicate: impl Fn(&ServedResource) -> bool) -> Option<ServedResource> {
        let find_cached = || {
            let resources = self.resources.lock().unwrap();
            resources
                .iter()
                .find(|resource| predicate(resource))
                .cloned()
        };
        find_cached().or_else(|| {
            let discovery = wait_until("discovery succeeds", || {
                block_on(self.client.discover_resources())
            });
            let mut resources = self.resources.lock().unwrap();
            *resources = discovery
                .resources
                .into_iter()
                .map(|entry| entry.resource)
                .collect();
            resources
                .iter()
                .find(|resource| predicate(resource))
                .cloned()
        })
    }

    fn find_resource_by_kind(&self, kind: &str) -> Option<ServedResource> {
        let kind = if kind == "Cluster" {
            "Cluster.cluster.karmada.io"
        } else {
            kind
        };
        self.find_resource(|resource| match kind.split_once('.') {
            Some((kind, group)) => {
                resource.kind == kind && get_api_group(&resource.api_version) == group
            }
            None => resource.kind == kind,
        })
    }

    /// Waits until `kind` is served and returns its resource.
    #[track_caller]
    pub fn wait_for_resource(&self, kind: &str) -> ServedResource {
        wait_until(&format!("{} serves {kind}", self.name()), || {
            self.find_resource_by_kind(kind)
        })
    }

    /// Returns the URL path of an object, for [`Self::send_request`].
    #[track_caller]
    pub fn build_object_path(&self, kind: &str, namespace: &str, name: &str) -> String {
        self.wait_for_resource(kind)
            .build_object_path(namespace, name)
    }

    /// Applies `manifests` in order with forced server-side apply, and returns the last response.
    #[track_caller]
    pub fn apply_objects(&self, manifests: impl IntoManifests) -> Value {
        self.apply_objects_as("test", manifests)
    }

    /// Like [`Self::apply_objects`], with `manager` as the field manager.
    #[track_caller]
    pub fn apply_objects_as(&self, manager: &str, manifests: impl IntoManifests) -> Value {
        self.try_apply_objects_as(manager, manifests).unwrap()
    }

    /// Like [`Self::apply_objects`], but returns the error if the server rejects an object.
    #[track_caller]
    pub fn try_apply_objects(&self, manifests: impl IntoManifests) -> Result<Value, client::Error> {
        self.try_apply_objects_as("test", manifests)
    }

    #[track_caller]
    fn try_apply_objects_as(
        &self,
        manager: &str,
        manifests: impl IntoManifests,
    ) -> Result<Value, client::Error> {
        let mut stored = Value::Null;
        for object in manifests.into_objects() {
            let matches_type = |resource: &ServedResource| {
                resource.kind == object.kind() && resource.api_version == object.api_version()
            };
            let resource = wait_until(&format!("{} serves {}", self.name(), object.kind()), || {
                self.find_resource(matches_type)
            });
            let namespace = if object.namespace().is_empty() {
                "default"
            } else {
                object.namespace()
            };
            // The server uses the first value of a repeated query parameter.
            let path = format!(
                "{}?fieldManager={manager}",
                resource.build_object_path(namespace, object.name())
            );
            stored = self.send_request(ApiRequest::apply(path, object.to_string()).with_force())?;
        }
        Ok(stored)
    }

    /// Creates a namespace whose name starts with `prefix` and is unique.
    pub fn create_namespace(&self, prefix: &str) -> String {
        let name = generate_unique_name(prefix);
        self.apply_objects(
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}),
        );
        name
    }

    /// Returns the object, or `None` if the object or its kind does not exist.
    #[track_caller]
    pub fn get_object(&self, kind: &str, namespace: &str, name: &str) -> Option<Value> {
        client::ignore_not_found(
            self.send_request(ApiRequest::get(
                self.find_resource_by_kind(kind)?
                    .build_object_path(namespace, name),
            )),
        )
        .unwrap()
    }

    /// Waits until the object exists and passes `check`, and returns the object.
    #[track_caller]
    pub fn wait_for_object(
        &self,
        kind: &str,
        namespace: &str,
        name: &str,
        check: impl Fn(&Value) -> bool,
    ) -> Value {
        wait_until(
            &format!("{kind} {namespace}/{name} matches on {}", self.name()),
            || match self.get_object(kind, namespace, name) {
                Some(object) if check(&object) => Ok(object),
                Some(mut object) => {
                    object["metadata"]["managedFields"].take();
                    Err(format!("the current object is {object:#}"))
                }
                None => Err("the object does not exist".to_owned()),
            },
        )
    }

    /// Waits until an object does not exist.
    #[track_caller]
    pub fn wait_for_deletion(&self, kind: &str, namespace: &str, name: &str) {
        let description = format!("{kind} {namespace}/{name} is deleted from {}", self.name());
        wait_until(&description, || {
            self.get_object(kind, namespace, name).is_none()
        });
    }

    #[track_caller]
    pub fn list_objects(&self, kind: &str, namespace: &str) -> Vec<Value> {
        let query = ListQuery {
            namespace: namespace.to_owned(),
            ..ListQuery::new(self.wait_for_resource(kind))
        };
        block_on(self.client.list_objects(&query)).unwrap()
    }

    /// Sends a JSON merge patch, as the field manager `test-patch`.
    #[track_caller]
    pub fn patch_object(&self, kind: &str, namespace: &str, name: &str, patch: Value) -> Value {
        self.send_request(ApiRequest::merge_patch(
            self.build_object_path(kind, namespace, name) + "?fieldManager=test-patch",
            &patch,
        ))
        .unwrap()
    }

    /// Merges `status` into an object's status, as its controller would.
    #[track_caller]
    pub fn patch_status(&self, kind: &str, namespace: &str, name: &str, status: Value) -> Value {
        let path =
            self.build_object_path(kind, namespace, name) + "/status?fieldManager=test-patch";
        self.send_request(ApiRequest::merge_patch(path, &json!({"status": status})))
            .unwrap()
    }

    /// Reports the one replica of `deployment` as available, as its controller would.
    #[track_caller]
    pub fn set_available_status(&self, deployment: &Value) {
        let metadata = &deployment["metadata"];
        let status = json!({
            "observedGeneration": metadata["generation"],
            "replicas": 1,
            "updatedReplicas": 1,
            "readyReplicas": 1,
            "availableReplicas": 1,
        });
        let [namespace, name] =
            ["namespace", "name"].map(|field| metadata[field].as_str().unwrap());
        self.patch_status("Deployment", namespace, name, status);
    }

    #[track_caller]
    pub fn delete_object(&self, kind: &str, namespace: &str, name: &str) {
        self.send_request(ApiRequest::delete(
            self.build_object_path(kind, namespace, name),
            None,
        ))
        .unwrap();
    }

    /// Counts write requests since the API server started, excluding leases and access reviews.
    pub fn count_writes(&self) -> u64 {
        self.count_matching_writes(|resource| {
            resource != "leases" && !resource.ends_with("reviews")
        })
    }

    /// Counts write requests to the resource `plural`, such as `deployments`, and its status.
    pub fn count_resource_writes(&self, plural: &str) -> u64 {
        self.count_matching_writes(|resource| resource == plural)
    }

    fn count_matching_writes(&self, is_counted: impl Fn(&str) -> bool) -> u64 {
        let metrics = self
            .send_request(ApiRequest::get("/metrics").with_accept("text/plain"))
            .unwrap();
        let parse_count = |line: &str| {
            let (labels, count) = line
                .strip_prefix("apiserver_request_total{")?
                .rsplit_once("} ")?;
            let get_label = |name: &str| {
                let (_, remainder) = labels.split_once(&format!(",{name}=\""))?;
                remainder.split('"').next()
            };
            let is_write =
                ["POST", "PUT", "PATCH", "APPLY", "DELETE"].contains(&get_label("verb")?);
            (is_write && is_counted(get_label("resource")?))
                .then(|| count.parse::<f64>().unwrap() as u64)
        };
        metrics
            .as_str()
            .unwrap()
            .lines()
            .filter_map(parse_count)
            .sum()
    }

    /// Starts recording the watch events of `kind` in `namespace`.
    #[track_caller]
    pub fn record_watch_events(&self, kind: &str, namespace: &str) -> WatchRecorder {
        let query = ListQuery {
            namespace: namespace.to_owned(),
            ..ListQuery::new(self.wait_for_resource(kind))
        };
        // After a restart, the server rejects watches and cached lists of a kind until its watch
        // cache is filled.
        let cached_list = ApiRequest::get(query.resource.build_collection_path(namespace))
            .with_param("resourceVersion", "0");
        wait_until(&format!("{} can watch {kind}", self.name()), || {
            self.send_request(cached_list.clone())
        });
        let client = self.client.clone();
        let events = Arc::<Mutex<Vec<_>>>::default();
        let (sender, mut receiver) = tokio::sync::mpsc::channel(1024);
        let watch_task = RUNTIME.spawn(async move {
            client
                .list_and_watch(
                    &query,
                    |json| query.decode_object(json),
                    sender,
                    |event| event,
                )
                .await
        });
        assert!(
            matches!(receiver.blocking_recv(), Some(WatcherEvent::Listed(_))),
            "cannot list {kind}"
        );
        let task_events = events.clone();
        RUNTIME.spawn(async move {
            while let Some(event) = receiver.recv().await {
                task_events.lock().unwrap().push(event);
            }
        });
        WatchRecorder { events, watch_task }
    }

    /// Builds a command for the `pennant` binary with this server's kubeconfig.
    pub fn build_pennant_command(&self) -> Command {
        self.set_kubeconfig_env(build_pennant_command())
    }

    /// Builds a command for the pinned kubectl or helm with this server's kubeconfig.
    pub fn build_tool_command(&self, program: Executable) -> Command {
        self.set_kubeconfig_env(build_tool_command(program))
    }

    fn set_kubeconfig_env(&self, mut command: Command) -> Command {
        command
            .env("KUBECONFIG", self.get_kubeconfig_path())
            .env("KUBECACHEDIR", self.cluster.directory.join("kubectl-cache"));
        command
    }

    pub fn run_pennant(&self, arguments: &[&str]) -> CommandOutput {
        self.build_pennant_command()
            .args(arguments)
            .run_to_completion()
    }

    pub fn run_kubectl(&self, arguments: &[&str]) -> CommandOutput {
        self.build_tool_command(Executable::Kubectl)
            .args(arguments)
            .run_to_completion()
    }

    pub fn run_helm(&self, arguments: &[&str]) -> CommandOutput {
        self.build_tool_command(Executable::Helm)
            .args(arguments)
            .run_to_completion()
    }
}

impl Drop for TestServer {
    fn drop(&mut self) {
        if let Some(task) = &self.node_task {
            task.abort();
        }
        for process in [&self.controller_manager, &self.api_server, &self.etcd] {
            _ = process.lock().map(|mut process| process.take());
        }
        // Each etcd preallocates 128 MB of WAL, and a test run starts hundreds.
        _ = std::fs::remove_dir_all(self.cluster.directory.join("etcd"));
    }
}

/// Recorded watch events. Reading panics if the watch was interrupted and may have missed events.
pub struct WatchRecorder {
    events: Arc<Mutex<Vec<WatcherEvent<Value>>>>,
    watch_task: JoinHandle<()>,
}

impl WatchRecorder {
    /// Returns every object version that was created or updated so far, in order.
    #[track_caller]
    pub fn get_applied_objects(&self) -> Vec<Value> {
        self.filter_objects(EventType::Applied)
    }

    /// Returns every object that was deleted so far, in order.
    #[track_caller]
    pub fn get_deleted_objects(&self) -> Vec<Value> {
        self.filter_objects(EventType::Deleted)
    }

    #[track_caller]
    fn filter_objects(&self, event_type: EventType) -> Vec<Value> {
        let select_object = |event: &WatcherEvent<Value>| {
            let (actual_type, object) = match event {
                WatcherEvent::Applied(object) => (EventType::Applied, object),
                WatcherEvent::Deleted(object) => (EventType::Deleted, object),
                other => panic!("the watch was interrupted: {other:?}"),
            };
            (actual_type == event_type).then(|| object.clone())
        };
        self.events
            .lock()
            .unwrap()
            .iter()
            .filter_map(select_object)
            .collect()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum EventType {
    Applied,
    Deleted,
}

impl Drop for WatchRecorder {
    fn drop(&mut self) {
        self.watch_task.abort();
    }
}
