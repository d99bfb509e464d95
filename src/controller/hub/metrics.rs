//! Prometheus metrics and health endpoints. No label contains a template name or an error message.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response, StatusCode, header};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;

use super::health::{HealthError, HubHealth};
use super::state::HubGauges;
use crate::controller::federation::ReplicationMetrics;
use crate::controller::member::SyncRequestCounter;

const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
const ACCEPT_FAILURE_DELAY: Duration = Duration::from_millis(100);
const OPEN_METRICS_CONTENT_TYPE: &str =
    "application/openmetrics-text; version=1.0.0; charset=utf-8";

type MetricLabels<const N: usize> = [(&'static str, String); N];

pub(crate) struct HubMetrics {
    registry: Registry,
    pub(crate) health: HubHealth,
    pub(crate) panics: Counter,
    pub(crate) leader: Gauge,
    pub(crate) member_requests: SyncRequestCounter,
    pub(crate) hub_write_failures: Counter,
    pub(crate) plan_seconds: Histogram,
    pub(crate) replication: ReplicationMetrics,
    queued_templates: Gauge,
    unscheduled_templates: Gauge,
    member_ready: Family<MetricLabels<1>, Gauge>,
    orphaned_objects: Family<MetricLabels<1>, Gauge>,
    member_objects: Family<MetricLabels<2>, Gauge>,
    unhealthy_objects: Family<MetricLabels<2>, Gauge>,
    stopped_rollouts: Family<MetricLabels<2>, Gauge>,
}

impl HubMetrics {
    pub(crate) fn new() -> Self {
        fn register_metric<M: prometheus_client::registry::Metric + Clone>(
            registry: &mut Registry,
            name: &str,
            help: &str,
            metric: M,
        ) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("pennant");
        let plan_seconds = Histogram::new(exponential_buckets(0.0001, 4.0, 9));
        Self {
            health: HubHealth::new(),
            panics: register_metric(
                &mut registry,
                "panics",
                "Panics of a plan, a member's controller or the hub's controller",
                Counter::default(),
            ),
            leader: register_metric(
                &mut registry,
                "leader",
                "Whether this process is the leader",
                Gauge::default(),
            ),
            member_requests: register_metric(
                &mut registry,
                "member_requests",
                "Sync requests to member clusters, by outcome",
                Family::default(),
            ),
            hub_write_failures: register_metric(
                &mut registry,
                "hub_write_failures",
                "Failed writes of bindings and statuses",
                Counter::default(),
            ),
            plan_seconds: register_metric(
                &mut registry,
                "plan_seconds",
                "The duration of one template reconcile",
                plan_seconds,
            ),
            queued_templates: register_metric(
                &mut registry,
                "queued_templates",
                "Templates whose dispatched work is outdated",
                Gauge::default(),
            ),
            unscheduled_templates: register_metric(
                &mut registry,
                "unscheduled_templates",
                "Templates that match a policy and are not scheduled",
                Gauge::default(),
            ),
            member_ready: register_metric(
                &mut registry,
                "member_ready",
                "Whether a member cluster is ready",
                Family::default(),
            ),
            orphaned_objects: register_metric(
                &mut registry,
                "left_behind_objects",
                "Orphaned member objects, which `pennant prune` deletes",
                Family::default(),
            ),
            member_objects: register_metric(
                &mut registry,
                "copies",
                "Member objects, by sync state and health",
                Family::default(),
            ),
            unhealthy_objects: register_metric(
                &mut registry,
                "unhealthy_copies",
                "Unhealthy member objects, by the namespace of their template and their cluster",
                Family::default(),
            ),
            stopped_rollouts: register_metric(
                &mut registry,
                "stopped_rollouts",
                "Rollouts that were rolled back, are halted or wait for an approval",
                Family::default(),
            ),
            replication: ReplicationMetrics::register_in(&mut registry),
            registry,
        }
    }

    /// Clears the gauges while the controller restarts, so that stale values do not mask another
    /// process's.
    pub(crate) fn reset_gauges(&self) {
        self.health.record_state(false, 0);
        self.leader.set(0);
        self.set_gauges(HubGauges::default());
    }

    /// Replaces all series that [`HubGauges`] covers.
    pub(crate) fn set_gauges(&self, gauges: HubGauges) {
        let convert_count = |count: usize| i64::try_from(count).unwrap_or(i64::MAX);
        self.member_ready.clear();
        self.orphaned_objects.clear();
        self.member_objects.clear();
        for cluster in gauges.clusters {
            let labels = [("cluster", cluster.name)];
            self.member_ready
                .get_or_create(&labels)
                .set(cluster.is_ready.into());
            self.orphaned_objects
                .get_or_create(&labels)
                .set(convert_count(cluster.orphaned_object_count));
        }
        for ((state, health), count) in gauges.member_object_counts {
            let labels = [("state", state.to_string()), ("health", health.to_string())];
            self.member_objects
                .get_or_create(&labels)
                .set(convert_count(count));
        }
        for (family, label_name, counts) in [
            (
                &self.unhealthy_objects,
                "cluster",
                gauges.unhealthy_object_counts,
            ),
            (
                &self.stopped_rollouts,
                "state",
                gauges.stopped_rollout_counts,
            ),
        ] {
            family.clear();
            for ((namespace, label), count) in counts.into_bounded_series() {
                let labels = [("namespace", namespace), (label_name, label)];
                family.get_or_create(&labels).set(convert_count(count));
            }
        }
        self.unscheduled_templates
            .set(convert_count(gauges.unscheduled_template_count));
        self.queued_templates
            .set(convert_count(gauges.queued_template_count));
    }

    /// Serves /metrics, /healthz and /readyz.
    pub(crate) async fn serve_endpoints(self: Arc<Self>, listener: TcpListener) {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_FAILURE_DELAY).await;
                continue;
            };
            let metrics = self.clone();
            let service = service_fn(move |request| {
                std::future::ready(Ok::<_, Infallible>(metrics.handle_request(&request)))
            });
            let connection = http1::Builder::new()
                .keep_alive(false)
                .serve_connection(TokioIo::new(stream), service);
            tokio::spawn(tokio::time::timeout(CONNECTION_TIMEOUT, connection));
        }
    }

    fn handle_request<B>(&self, request: &Request<B>) -> Response<String> {
        let mut response = Response::new(String::new());
        let (status, text) = match request.uri().path() {
            "/metrics" => {
                response.headers_mut().insert(
                    header::CONTENT_TYPE,
                    header::HeaderValue::from_static(OPEN_METRICS_CONTENT_TYPE),
                );
                let _ = encode(response.body_mut(), &self.registry);
                return response;
            }
            "/healthz" => describe_health(self.health.check_liveness()),
            "/readyz" => describe_health(self.health.check_readiness()),
            _ => (
                StatusCode::NOT_FOUND,
                "unknown path; expected /metrics, /healthz or /readyz\n".into(),
            ),
        };
        *response.status_mut() = status;
        *response.body_mut() = text;
        response
    }
}

fn describe_health(result: Result<(), HealthError>) -> (StatusCode, String) {
    match result {
        Ok(()) => (StatusCode::OK, "ok\n".into()),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")),
    }
}
