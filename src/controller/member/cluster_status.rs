//! Probes a member's health, API resources and capacity, and publishes its client while ready.

mod admin_role;

use std::collections::BTreeMap;
use std::mem::Discriminant;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{Instant, timeout};

use super::capacity_watch::CapacityWatch;
use super::{MemberConnection, MemberContext, ProbeOutcome};
use crate::api;
use crate::api::cluster::{ApiEnablement, ApiResource, ClusterStatus, SyncMode};
use crate::api::condition::{
    Condition, READY, ReadyReason, find_condition, truncate_timestamp_to_second,
};
use crate::api::object::ObjectKey;
use crate::runtime::client::{ApiRequest, Client, Error};
use crate::runtime::cluster_uid::read_cluster_uid;
use crate::runtime::connect::build_member_client;
use crate::runtime::member_directory::MemberDirectory;

const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const TICKS_PER_INTERVAL: f64 = 10.0;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(30);
/// After a restart, a fleet of more members defers discovery, so that pending writes go first.
const MAX_EAGER_DISCOVERY_MEMBERS: usize = 40;
const MIN_DISCOVERY_DEFERRAL: Duration = Duration::from_secs(5);
/// A series of triggers, as from many new CRDs, causes one discovery.
const TRIGGER_DEBOUNCE_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct ClusterProber {
    context: Arc<MemberContext>,
    connection: watch::Receiver<MemberConnection>,
    client_sender: watch::Sender<Option<Client>>,
    status_sender: mpsc::Sender<Box<ClusterStatus>>,
    /// Notified by the worker on a watch error or CRD change, to run the probe and discovery early.
    probe_trigger: Arc<Notify>,
    /// The client, with the connection key that it was built from.
    cached_client: Option<(Value, Client)>,
    /// Whether `client_sender` contains `cached_client`.
    is_client_published: bool,
    /// The result of [`get_existing_secret_key`] at the previous probe.
    previous_secret_key: Option<ObjectKey>,
    status: ClusterStatus,
    published_outcome: Option<Discriminant<ProbeOutcome>>,
    last_success_time: Option<Timestamp>,
    failing_since: Option<Instant>,
    next_discovery_at: Instant,
    /// The ETag of `status.api_enablements`.
    discovery_etag: Option<http::HeaderValue>,
    /// Uses the published client.
    capacity_watch: Option<CapacityWatch>,
}

/// The content of a Ready condition that is False.
struct ProbeFailure {
    reason: ReadyReason,
    message: String,
    /// Whether the failure takes effect without `--cluster-failure-threshold`.
    is_immediate: bool,
}

impl ProbeFailure {
    fn new(reason: ReadyReason, message: String) -> Self {
        Self {
            reason,
            message,
            is_immediate: reason == ReadyReason::WrongCluster,
        }
    }
}

impl From<Error> for ProbeFailure {
    fn from(error: Error) -> Self {
        if error.is_unauthorized() || error.is_forbidden() {
            let message = format!("the member rejected the hub's credential: {error}");
            Self::new(ReadyReason::CredentialRejected, message)
        } else if error.has_response() {
            Self::new(ReadyReason::ClusterNotReady, error.to_string())
        } else {
            Self::new(ReadyReason::ClusterNotReachable, error.to_string())
        }
    }
}

impl ClusterProber {
    pub(crate) fn new(
        context: Arc<MemberContext>,
        connection: watch::Receiver<MemberConnection>,
        client_sender: watch::Sender<Option<Client>>,
        status_sender: mpsc::Sender<Box<ClusterStatus>>,
        probe_trigger: Arc<Notify>,
    ) -> Self {
        let status = connection.borrow().cluster.status.clone();
        let previous_secret_key = get_existing_secret_key(&connection.borrow());
        let now = Instant::now();
        Self {
            context,
            connection,
            client_sender,
            status_sender,
            probe_trigger,
            cached_client: None,
            is_client_published: false,
            previous_secret_key,
            published_outcome: None,
            last_success_time: status.last_seen_time,
            status,
            failing_since: None,
            next_discovery_at: now,
            discovery_etag: None,
            capacity_watch: None,
        }
    }

    pub(crate) async fn run_probe_loop(mut self, probe_request: Arc<Notify>) {
        let mut needs_capacity = self.context.needs_capacity.subscribe();
        loop {
            let connection = self.connection.borrow_and_update().clone();
            let started_at = Instant::now();
            match self.probe_member(&connection).await {
                Ok(client) => {
                    self.publish_outcome(&connection, ProbeOutcome::Succeeded { started_at });
                    self.handle_probe_success(&client).await;
                    if *needs_capacity.borrow_and_update() {
                        self.refresh_capacity(&client).await;
                    } else {
                        self.capacity_watch = None;
                        self.status.node_summary = None;
                        self.status.resource_summary = None;
                    }
                }
                Err(failure) => {
                    self.publish_outcome(&connection, ProbeOutcome::Failed);
                    self.handle_probe_failure(&failure);
                }
            }
            if self
                .status_sender
                .send(self.status.clone().into())
                .await
                .is_err()
            {
                return;
            }
            let mut interval = self.context.config.cluster_status_update_frequency;
            if self.failing_since.is_some() {
                interval = interval.min(RETRY_INTERVAL);
            }
            let next_probe_at = align_next_probe(self.context.started_at, interval);
            let trigger = async {
                tokio::time::sleep(RETRY_INTERVAL).await;
                self.probe_trigger.notified().await;
                // Set first, since the next periodic probe ends the wait.
                self.next_discovery_at = Instant::now();
                while timeout(TRIGGER_DEBOUNCE_INTERVAL, self.probe_trigger.notified())
                    .await
                    .is_ok()
                {}
            };
            tokio::select! {
                () = tokio::time::sleep_until(next_probe_at) => {}
                () = trigger => {}
                () = probe_request.notified() => self.published_outcome = None,
                Ok(()) = self.connection.changed() => {}
                Ok(()) = needs_capacity.changed() => {}
            }
        }
    }

    async fn probe_member(
        &mut self,
        connection: &MemberConnection,
    ) -> Result<Client, ProbeFailure> {
        let previous_key = std::mem::replace(
            &mut self.previous_secret_key,
            get_existing_secret_key(connection),
        );
        // After a change of `spec.secretRef`, the new Secret may only be missing from the cache.
        let is_secret_deleted = connection.secret.is_none()
            && previous_key.is_some()
            && previous_key == get_secret_key(connection);
        let client = self
            .get_or_build_client(connection)
            .map_err(|failure| ProbeFailure {
                // Deleting the Secret revokes the hub's access, so writes must stop immediately.
                is_immediate: is_secret_deleted,
                ..failure
            })?;
        check_health(&client).await?;
        let expected_uid = &connection.cluster.spec.id;
        let is_unverified = !self.is_client_published || self.failing_since.is_some();
        if is_unverified && !expected_uid.is_empty() {
            check_cluster_uid(&client, expected_uid).await?;
        }
        Ok(client)
    }

    fn get_or_build_client(
        &mut self,
        connection: &MemberConnection,
    ) -> Result<Client, ProbeFailure> {
        let key = compute_connection_key(connection);
        if let Some((cached_key, client)) = &self.cached_client
            && *cached_key == key
        {
            return Ok(client.clone());
        }
        self.cached_client = None;
        self.is_client_published = false;
        let client = build_client(connection, &self.context.directory)?;
        self.cached_client = Some((key, client.clone()));
        Ok(client)
    }

    fn publish_outcome(&mut self, connection: &MemberConnection, outcome: ProbeOutcome) {
        let variant = std::mem::discriminant(&outcome);
        if self.published_outcome.replace(variant) != Some(variant) {
            self.context
                .probe_outcomes
                .send_value(connection.cluster.name.as_str().into(), outcome);
        }
    }

    fn get_ready_condition(&self) -> Option<&Condition> {
        find_condition(&self.status.conditions, READY)
    }

    async fn handle_probe_success(&mut self, client: &Client) {
        if !self.is_client_published {
            self.is_client_published = true;
            self.capacity_watch = None;
            self.client_sender.send_replace(Some(client.clone()));
            self.next_discovery_at = Instant::now() + self.compute_discovery_deferral();
        }
        self.last_success_time = Some(truncate_timestamp_to_second(Timestamp::now()));
        self.failing_since = None;
        if !self.get_ready_condition().is_some_and(Condition::is_true) {
            tracing::info!("cluster is ready");
        }
        self.status.conditions = vec![Condition::from_ready_reason(ReadyReason::ClusterReady, "")];
        self.status.last_seen_time = None;
        if self.next_discovery_at <= Instant::now() {
            self.next_discovery_at = Instant::now() + DISCOVERY_INTERVAL;
            if let Err(error) = self.refresh_discovery(client).await {
                tracing::warn!(%error, "API discovery failed");
            }
        }
    }

    /// Zero unless the controller has just started, and the stored status has the member's APIs.
    fn compute_discovery_deferral(&self) -> Duration {
        let is_deferred = self.context.started_at.elapsed() < DISCOVERY_INTERVAL
            && self.context.member_count.load(Ordering::Relaxed) > MAX_EAGER_DISCOVERY_MEMBERS
            && self.discovery_etag.is_none()
            && !self.status.api_enablements.is_empty();
        if !is_deferred {
            return Duration::ZERO;
        }
        MIN_DISCOVERY_DEFERRAL
            + (DISCOVERY_INTERVAL - MIN_DISCOVERY_DEFERRAL).mul_f64(fastrand::f64())
    }

    /// A ready member stays ready for `--cluster-failure-threshold`, so that a transient failure
    /// causes no eviction. The client is withdrawn before the status is published.
    fn handle_probe_failure(&mut self, failure: &ProbeFailure) {
        let failure_duration = self
            .failing_since
            .get_or_insert_with(Instant::now)
            .elapsed();
        if self.get_ready_condition().is_some_and(Condition::is_true)
            && !failure.is_immediate
            && failure_duration < self.context.config.cluster_failure_threshold
        {
            return;
        }
        if self
            .get_ready_condition()
            .is_none_or(|ready| !ready.has_reason(failure.reason))
        {
            let condition = Condition::from_ready_reason(failure.reason, &failure.message);
            tracing::warn!(cause = condition.message, "cluster is not ready");
            self.status.conditions = vec![condition];
        }
        self.status.last_seen_time = self.last_success_time;
        self.capacity_watch = None;
        self.is_client_published = false;
        self.client_sender
            .send_if_modified(|client| client.take().is_some());
    }

    async fn refresh_discovery(&mut self, client: &Client) -> Result<(), Error> {
        let version: Value = client.request_json(ApiRequest::get("/version")).await?;
        let version = version["gitVersion"].as_str().unwrap_or_default();
        // The ETag does not cover the core group, which changes only with the server's version.
        let etag = self
            .discovery_etag
            .clone()
            .filter(|_| version == self.status.kubernetes_version);
        let Some(discovery) = client.discover_resources_if_changed(etag).await? else {
            let enablements = self.status.api_enablements.iter().cloned().collect();
            return self.store_api_enablements(client, enablements).await;
        };
        let mut resources_by_version: BTreeMap<String, Vec<ApiResource>> = BTreeMap::new();
        for entry in discovery.resources {
            let resource = entry.resource;
            resources_by_version
                .entry(resource.api_version)
                .or_default()
                .push(ApiResource {
                    name: resource.plural,
                    kind: resource.kind,
                    cluster_scoped: !resource.namespaced,
                    admin_verbs: Vec::new(),
                });
        }
        // A group whose aggregated server is unavailable keeps its previous entry.
        for previous in self.status.api_enablements.iter() {
            if discovery
                .stale_api_versions
                .contains(&previous.group_version)
            {
                resources_by_version
                    .insert(previous.group_version.clone(), previous.resources.clone());
            }
        }
        let enablements = resources_by_version
            .into_iter()
            .map(|(group_version, mut resources)| {
                resources.sort();
                ApiEnablement {
                    group_version,
                    resources,
                }
            });
        self.store_api_enablements(client, enablements.collect())
            .await?;
        self.status.kubernetes_version = version.to_owned();
        self.discovery_etag = discovery.etag;
        Ok(())
    }

    async fn store_api_enablements(
        &mut self,
        client: &Client,
        mut enablements: Vec<ApiEnablement>,
    ) -> Result<(), Error> {
        admin_role::read_admin_verbs(client, &mut enablements).await?;
        self.status.api_enablements = enablements.into_iter().collect();
        Ok(())
    }

    async fn refresh_capacity(&mut self, client: &Client) {
        let watch = self
            .capacity_watch
            .get_or_insert_with(|| CapacityWatch::new(client.clone()));
        if let Some((nodes, resources)) = watch.read_summary().await {
            self.status.node_summary = nodes;
            self.status.resource_summary = Some(resources);
        }
    }
}

/// About `interval` from now, rounded to a tick since `origin`. Probes that share a timer wakeup
/// cost less CPU in a large fleet.
fn align_next_probe(origin: Instant, interval: Duration) -> Instant {
    let tick = interval
        .div_f64(TICKS_PER_INTERVAL)
        .max(Duration::from_millis(1));
    origin + tick.mul_f64((origin.elapsed().div_duration_f64(tick) + TICKS_PER_INTERVAL).round())
}

/// The values whose change requires a new client.
fn compute_connection_key(connection: &MemberConnection) -> Value {
    let spec = &connection.cluster.spec;
    let credential = connection.secret.as_ref().map(|secret| &secret["data"]);
    json!([
        spec.id,
        spec.sync_mode,
        spec.api_endpoint,
        spec.tls_server_name,
        spec.proxy_url,
        spec.proxy_header,
        spec.insecure_skip_tls_verification,
        spec.access_scope,
        credential
    ])
}

/// The key in `spec.secretRef`.
fn get_secret_key(connection: &MemberConnection) -> Option<ObjectKey> {
    let reference = connection.cluster.spec.secret_ref.as_ref()?;
    Some(api::SECRET.build_key(&reference.namespace, &reference.name))
}

/// The key in `spec.secretRef`, if that Secret exists.
fn get_existing_secret_key(connection: &MemberConnection) -> Option<ObjectKey> {
    get_secret_key(connection).filter(|_| connection.secret.is_some())
}

fn build_client(
    connection: &MemberConnection,
    directory: &MemberDirectory,
) -> Result<Client, ProbeFailure> {
    let name = &connection.cluster.name;
    let result = match (get_secret_key(connection), &connection.secret) {
        _ if connection.cluster.spec.sync_mode == SyncMode::Pull => {
            Client::from_tunnels(name, directory.get_tunnels(name))
                .map_err(|error| error.to_string())
        }
        (None, _) => Err("spec.secretRef is not set".to_owned()),
        (Some(key), None) => Err(format!("{key} does not exist")),
        (Some(_), Some(secret)) => {
            build_member_client(&connection.cluster, secret).map_err(|error| error.to_string())
        }
    };
    result.map_err(|message| ProbeFailure::new(ReadyReason::CredentialUnusable, message))
}

async fn check_health(client: &Client) -> Result<(), Error> {
    let send_probe =
        |path| client.send_request(ApiRequest::get(path).with_idle_timeout(PROBE_TIMEOUT));
    match send_probe("/readyz").await {
        Err(error) if error.is_not_found() => send_probe("/healthz").await.map(drop),
        result => result.map(drop),
    }
}

async fn check_cluster_uid(client: &Client, expected_uid: &str) -> Result<(), ProbeFailure> {
    let uid = timeout(PROBE_TIMEOUT, read_cluster_uid(client))
        .await
        .map_err(|_| Error::TimedOut(PROBE_TIMEOUT))??;
    if uid != expected_uid {
        let message =
            format!("the cluster at spec.apiEndpoint has UID {uid}, but spec.id is {expected_uid}");
        return Err(ProbeFailure::new(ReadyReason::WrongCluster, message));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;
    use crate::api::cluster::Cluster;
    use crate::controller::member::MemberConfig;

    const FAILURE_THRESHOLD: Duration = Duration::from_secs(15);

    fn build_connection(secret_name: &str, secret: Option<Value>) -> MemberConnection {
        let spec = json!({"secretRef": {"namespace": "karmada-cluster", "name": secret_name}});
        let mut cluster =
            Cluster::from_object(&json!({"metadata": {"name": "eu"}, "spec": spec})).unwrap();
        cluster.status.conditions =
            vec![Condition::from_ready_reason(ReadyReason::ClusterReady, "")];
        MemberConnection {
            cluster: cluster.into(),
            secret: secret.map(Arc::new),
        }
    }

    fn build_ready_prober(secret_name: &str, secret: Option<Value>) -> ClusterProber {
        let config = MemberConfig {
            member_concurrency: 1,
            cluster_status_update_frequency: Duration::from_secs(5),
            cluster_failure_threshold: FAILURE_THRESHOLD,
        };
        ClusterProber::new(
            MemberContext::new("hub".into(), config, Default::default(), 1).into(),
            watch::channel(build_connection(secret_name, secret)).1,
            watch::channel(None).0,
            mpsc::channel(1).0,
            Arc::default(),
        )
    }

    /// Probes with the missing Secret `eu`, which sends no request. Returns whether Ready is True.
    async fn probe_cluster_without_secret(prober: &mut ClusterProber) -> bool {
        let connection = build_connection("eu", None);
        let failure = prober.probe_member(&connection).await.err().unwrap();
        prober.handle_probe_failure(&failure);
        prober.get_ready_condition().unwrap().is_true()
    }

    #[tokio::test(start_paused = true)]
    async fn prober_reports_not_ready_only_after_failure_threshold() {
        let mut prober = build_ready_prober("eu", None);
        assert!(probe_cluster_without_secret(&mut prober).await);
        advance(FAILURE_THRESHOLD - Duration::from_millis(1)).await;
        assert!(probe_cluster_without_secret(&mut prober).await);
        advance(Duration::from_millis(1)).await;
        assert!(!probe_cluster_without_secret(&mut prober).await);
    }

    #[tokio::test(start_paused = true)]
    async fn prober_applies_failure_threshold_after_secret_ref_change() {
        let mut prober = build_ready_prober("previous", Some(json!({})));
        assert!(probe_cluster_without_secret(&mut prober).await);
    }

    #[tokio::test(start_paused = true)]
    async fn prober_reports_not_ready_immediately_after_secret_deletion() {
        let mut prober = build_ready_prober("eu", Some(json!({})));
        assert!(!probe_cluster_without_secret(&mut prober).await);
        assert!(
            prober
                .get_ready_condition()
                .unwrap()
                .has_reason(ReadyReason::CredentialUnusable)
        );
    }
}
