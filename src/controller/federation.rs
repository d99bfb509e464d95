//! The controllers of the kinds that span members. They run on the leader, beside the hub's state
//! machine, and [`crate::federation`] makes their decisions.

mod autoscaler;
mod cron;
mod descheduler;
mod endpoints;
mod metrics_reader;
mod quota_status;
mod rebalancer;
mod replication;
mod service_imports;
mod shared_services;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tracing::Instrument;

pub(crate) use self::replication::ReplicationMetrics;
use crate::api::autoscaling::{AUTOSCALER_FIELD_MANAGER, ScaleTargetRef};
use crate::api::cluster::AccessScope;
use crate::api::condition::{Condition, VALID};
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::{KnownResource, ValidationErrors};
use crate::propagation::interpreter::InterpreterRegistry;
use crate::runtime::client::{
    ApiRequest, Client, Error, ListQuery, METADATA_ONLY, ServedResource, build_object_path,
};
use crate::runtime::duration::parse_duration;
use crate::runtime::reflector::Reflector;
use crate::runtime::task::{AbortOnDropHandle, spawn_task};

const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// The flags of these controllers.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "federation")]
pub(crate) struct FederationConfig {
    /// Interval between the decisions of a FederatedHPA
    #[arg(long, default_value = "15s", value_name = "DURATION", value_parser = parse_duration)]
    horizontal_pod_autoscaler_sync_period: Duration,
    /// Duration for which a pod must be unschedulable before its replica moves to another member
    #[arg(long, default_value = "5m", value_name = "DURATION", value_parser = parse_duration)]
    unschedulable_threshold: Duration,
}

/// What the controllers read from the hub's state machine.
pub(crate) struct HubSignals {
    pub(crate) is_leader: watch::Receiver<bool>,
    pub(crate) interpreters: watch::Receiver<Arc<InterpreterRegistry>>,
    /// Whether any placement depends on available capacity.
    pub(crate) needs_capacity: watch::Receiver<bool>,
    pub(crate) replication_metrics: ReplicationMetrics,
}

struct FederationContext {
    hub: Client,
    hub_id: String,
    config: FederationConfig,
    signals: HubSignals,
    /// Each member that is ready, with a number that identifies its client.
    members: DashMap<String, (u64, Client)>,
    /// By `apiVersion` and kind.
    hub_resources: DashMap<(String, String), ServedResource>,
    endpoints: endpoints::EndpointExchange,
}

/// Runs the controllers until it is dropped.
pub(crate) struct FederationControllers {
    context: Arc<FederationContext>,
    _task: AbortOnDropHandle<()>,
}

/// Removes a member from [`FederationContext::members`] when its tasks end.
struct MemberRegistration<'a> {
    context: &'a FederationContext,
    cluster: &'a str,
    client_id: u64,
}

impl Drop for MemberRegistration<'_> {
    fn drop(&mut self) {
        // A restarted member may have registered already.
        self.context
            .members
            .remove_if(self.cluster, |_, (id, _)| *id == self.client_id);
    }
}

impl FederationControllers {
    /// The controllers run on `runtime`, so that they never delay the event loop.
    pub(crate) fn new(
        hub: Client,
        hub_id: &str,
        config: &FederationConfig,
        signals: HubSignals,
        runtime: &Handle,
    ) -> Self {
        let context = Arc::new(FederationContext {
            hub,
            hub_id: hub_id.to_owned(),
            config: config.clone(),
            signals,
            members: DashMap::new(),
            hub_resources: DashMap::new(),
            endpoints: endpoints::EndpointExchange::default(),
        });
        let _runtime = runtime.enter();
        let task_context = context.clone();
        let task = spawn_task(async move {
            let context = &task_context;
            context.wait_for_leadership().await;
            tokio::join!(
                autoscaler::run_autoscalers(context),
                cron::run_cron_autoscalers(context),
                quota_status::report_quota_statuses(context),
                rebalancer::run_rebalancers(context),
                replication::run_replication_policies(context),
                shared_services::track_shared_services(context),
            );
        });
        Self {
            context,
            _task: task,
        }
    }

    /// Serves `cluster` until the sender of `clients` is dropped. Its value is `None` while the
    /// member is not ready.
    pub(crate) fn start_member(
        &self,
        cluster: &str,
        mut clients: watch::Receiver<Option<Client>>,
        get_access_scope: impl Fn() -> AccessScope + Send + 'static,
    ) {
        let span = tracing::info_span!("federation", cluster);
        let (context, cluster) = (self.context.clone(), cluster.to_owned());
        let supervisor = async move {
            context.wait_for_leadership().await;
            loop {
                let client = clients.borrow_and_update().clone();
                let member = client.map(|client| ReadyMember {
                    cluster: cluster.clone(),
                    client,
                    access_scope: get_access_scope(),
                });
                let _task = member.map(|member| {
                    spawn_task(serve_member(context.clone(), member).in_current_span())
                });
                if clients.changed().await.is_err() {
                    break;
                }
            }
        };
        spawn_task(supervisor.instrument(span)).detach();
    }
}

struct ReadyMember {
    cluster: String,
    client: Client,
    access_scope: AccessScope,
}

impl ReadyMember {
    /// Splits `query` by the namespaces that the hub may read.
    fn split_query(&self, query: ListQuery) -> Vec<ListQuery> {
        query.split_by_namespace(&self.access_scope.namespaces)
    }
}

async fn serve_member(context: Arc<FederationContext>, member: ReadyMember) {
    let client_id = fastrand::u64(..);
    context
        .members
        .insert(member.cluster.clone(), (client_id, member.client.clone()));
    let _registration = MemberRegistration {
        context: &context,
        cluster: &member.cluster,
        client_id,
    };
    tokio::join!(
        endpoints::exchange_endpoints(&context, &member),
        descheduler::run_descheduler(&context, &member)
    );
}

impl FederationContext {
    async fn wait_for_leadership(&self) {
        if self
            .signals
            .is_leader
            .clone()
            .wait_for(|is_leader| *is_leader)
            .await
            .is_err()
        {
            std::future::pending().await
        }
    }

    fn get_member_client(&self, cluster: &str) -> Option<(u64, Client)> {
        self.members.get(cluster).map(|entry| entry.value().clone())
    }

    fn get_interpreters(&self) -> Arc<InterpreterRegistry> {
        self.signals.interpreters.borrow().clone()
    }

    /// Runs `run_object` for each object of `resource`. It is aborted when the object is deleted,
    /// and starts again when its spec changes.
    async fn run_for_each_object<F: Future<Output = ()> + Send + 'static>(
        self: &Arc<Self>,
        resource: KnownResource,
        run_object: fn(Arc<Self>, Value) -> F,
    ) {
        let mut objects = Reflector::watch_objects(&self.hub, ListQuery::new(resource));
        let mut tasks: HashMap<(String, i64), AbortOnDropHandle<()>> = HashMap::new();
        loop {
            objects.wait_for_change().await;
            let mut previous_tasks = std::mem::take(&mut tasks);
            for object in objects.read_store().objects.values() {
                let version = (
                    object.get_metadata_field("uid").to_owned(),
                    object.generation(),
                );
                let task = previous_tasks.remove(&version);
                tasks.insert(
                    version,
                    task.unwrap_or_else(|| spawn_task(run_object(self.clone(), object.clone()))),
                );
            }
        }
    }

    /// Replaces the status of `object`, unless it was deleted and created again.
    async fn write_status(
        &self,
        resource: KnownResource,
        object: &ObjectKey,
        uid: &str,
        status: impl Serialize,
    ) -> Result<(), Error> {
        let path = build_object_path(resource, object.namespace(), object.name()) + "/status";
        let operations = json!([
            {"op": "test", "path": "/metadata/uid", "value": uid},
            {"op": "add", "path": "/status", "value": status},
        ]);
        let request = ApiRequest::json_patch(path, &operations).with_accept(METADATA_ONLY);
        let result = self.hub.send_request(request).await;
        result
            .map(drop)
            .inspect_err(|error| tracing::debug!(%error, %object, "cannot write the status"))
    }

    /// The path of a hub object. The error is the cause.
    async fn resolve_path(&self, api_version: &str, key: &ObjectKey) -> Result<String, String> {
        let type_key = (api_version.to_owned(), key.kind().to_owned());
        let cached = self
            .hub_resources
            .get(&type_key)
            .map(|resource| resource.clone());
        let resource = match cached {
            Some(resource) => resource,
            None => {
                let resource = self.hub.discover_resource(api_version, key.kind()).await;
                let resource = (resource.map_err(|error| error.to_string())?)
                    // Otherwise a tenant could scale an object outside its namespace.
                    .filter(|resource| resource.namespaced)
                    .ok_or_else(|| {
                        format!(
                            "the hub serves no namespaced kind {} in {api_version}",
                            key.kind()
                        )
                    })?;
                self.hub_resources.insert(type_key, resource.clone());
                resource
            }
        };
        Ok(resource.build_object_path(key.namespace(), key.name()))
    }

    /// Reads a hub object. The error is the cause.
    async fn read_hub_object(&self, api_version: &str, key: &ObjectKey) -> Result<Value, String> {
        let path = self.resolve_path(api_version, key).await?;
        let object = self
            .hub
            .get_object(path)
            .await
            .map_err(|error| format!("cannot read {key}: {error}"))?;
        object.ok_or_else(|| format!("{key} does not exist on the hub"))
    }

    /// Sets a template's replica count, unless it is no longer `expected_replicas`. The error is the
    /// cause.
    async fn scale_template(
        &self,
        namespace: &str,
        target: &ScaleTargetRef,
        expected_replicas: Option<i64>,
        replicas: i64,
    ) -> Result<(), String> {
        let key = target.to_key(namespace);
        let path = self.resolve_path(&target.api_version, &key).await? + "/scale";
        let precondition = expected_replicas
            .map(|count| json!({"op": "test", "path": "/spec/replicas", "value": count}));
        let update = json!({"op": "add", "path": "/spec/replicas", "value": replicas});
        let request =
            ApiRequest::json_patch(path, &precondition.into_iter().chain([update]).collect());
        match self
            .hub
            .send_request(request.with_field_manager(AUTOSCALER_FIELD_MANAGER))
            .await
        {
            Ok(_) => Ok(()),
            Err(error) if error.is_not_found() => Err(format!(
                "{key} does not exist on the hub, or has no scale subresource"
            )),
            Err(error) => Err(format!("cannot scale {key}: {error}")),
        }
    }
}

fn build_valid_condition<T>(spec: &Result<T, ValidationErrors>) -> Condition {
    match spec {
        Ok(_) => Condition::new(VALID, true, "Valid", ""),
        Err(errors) => Condition::new(VALID, false, "Invalid", &errors.to_string()),
    }
}
