//! Runs the reconciler of one replica group on its member, under a Lease there.

use std::sync::Arc;

use k8s_openapi::api::coordination::v1::Lease;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::Instant;

use super::{GroupScope, OperatorConfig, ReconcilerContext, watches};
use crate::api::cluster::AccessScope;
use crate::api::object::ObjectExt;
use crate::api::{DEPLOYMENT, KnownResource, LEASE};
use crate::database::render::format_controller_name;
use crate::runtime::client::{
    ApiRequest, Client, Error, ServedResource, build_object_path, ignore_not_found,
};
use crate::runtime::leader_election::{
    LeaderElector, LeaseClient, REQUEST_TIMEOUT, build_holder_removal,
};
use crate::runtime::task::{PanicBackoff, StopCause, TaskGroup};

/// The Lease `name`, which the Deployment of that name owns so that both are deleted together.
struct ControllerLease {
    client: Client,
    namespace: String,
    name: String,
}

impl ControllerLease {
    fn build_path(&self, resource: KnownResource) -> String {
        build_object_path(resource, &self.namespace, &self.name)
    }

    async fn send_request(&self, request: ApiRequest) -> Result<(), Error> {
        let request = request.with_timeout(REQUEST_TIMEOUT);
        self.client.send_request(request).await.map(drop)
    }
}

impl LeaseClient for ControllerLease {
    async fn get_lease(&self) -> Result<Option<Lease>, Error> {
        let request = ApiRequest::get(self.build_path(LEASE)).with_timeout(REQUEST_TIMEOUT);
        ignore_not_found(self.client.request_json(request).await)
    }

    async fn write_lease(&self, lease: Lease) -> Result<(), Error> {
        if let Some(version) = &lease.metadata.resource_version {
            let patch = json!({"metadata": {"resourceVersion": version}, "spec": lease.spec});
            return self
                .send_request(ApiRequest::merge_patch(self.build_path(LEASE), &patch))
                .await;
        }
        let deployment = self.client.get_object(self.build_path(DEPLOYMENT)).await?;
        let owners = Vec::from_iter(deployment.map(|deployment| {
            json!({
                "apiVersion": DEPLOYMENT.api_version,
                "kind": DEPLOYMENT.kind,
                "name": self.name,
                "uid": deployment.get_metadata_field("uid"),
            })
        }));
        let mut lease = json!(lease);
        lease["metadata"] = json!({"name": self.name, "ownerReferences": owners});
        let path = ServedResource::from(LEASE).build_collection_path(&self.namespace);
        self.send_request(ApiRequest::create(path, &lease)).await
    }

    async fn remove_holder(&self, holder_identity: &str) -> Result<(), Error> {
        self.send_request(build_holder_removal(
            self.build_path(LEASE),
            holder_identity,
        ))
        .await
    }
}

/// Reconciles the group `stateful_set` in `namespace` whenever this process holds its Lease, until
/// `shutdown` completes.
pub(crate) async fn run_group_controller(
    client: Client,
    namespace: &str,
    stateful_set: &str,
    config: OperatorConfig,
    shutdown: impl Future<Output = ()>,
) {
    let elector = LeaderElector::new(ControllerLease {
        client: client.clone(),
        namespace: namespace.to_owned(),
        name: format_controller_name(stateful_set),
    });
    let context = Arc::new(ReconcilerContext {
        scope: GroupScope::Member(stateful_set.to_owned()),
        config,
    });
    let run_terms = async {
        let mut panic_backoff = PanicBackoff::default();
        loop {
            let cause = run_term(&elector, &client, namespace, &context).await;
            if cause == Some(StopCause::Panicked) {
                elector.release_lease().await;
                tokio::time::sleep(panic_backoff.record_panic(Instant::now())).await;
            }
        }
    };
    let tasks = TaskGroup::new();
    tokio::select! {
        _ = tasks.run_future(run_terms) => {}
        () = shutdown => {}
    }
    // A standby takes over as soon as the Lease is released.
    tasks.stop_tasks();
    elector.release_lease().await;
}

/// Acquires the Lease, and reconciles until it is lost or the reconciler's tasks stop.
async fn run_term(
    elector: &LeaderElector<ControllerLease>,
    client: &Client,
    namespace: &str,
    context: &Arc<ReconcilerContext>,
) -> Option<StopCause> {
    let tasks = TaskGroup::new();
    let (leader_sender, mut is_leader) = watch::channel(false);
    let reconcile = async {
        if is_leader.wait_for(|is_leader| *is_leader).await.is_ok() {
            let access_scope = AccessScope {
                namespaces: vec![namespace.to_owned()],
                kinds: Vec::new(),
            };
            let (_, has_databases) = watch::channel(true);
            let context = context.clone();
            watches::run_member_operator(client.clone(), access_scope, has_databases, context)
                .await;
        }
    };
    let cause = tokio::select! {
        loss = elector.run_election(leader_sender, tasks.clone()) => {
            tracing::warn!(%loss, "stopped reconciling the replica group");
            None
        }
        result = tasks.run_future(reconcile) => result.err(),
    };
    tasks.stop_tasks();
    cause
}
