//! Integration tests of scheduling, failover, status aggregation and hooks, and of their commands.

mod coexistence;
mod custom_kinds;
mod failover;
mod federation;
mod interpret;
mod policy_match;
mod readiness;
mod tenancy;
mod webhook;

use std::sync::LazyLock;

use pennant::api::binding::{ResourceBinding, SyncState};
use pennant::api::object::ObjectExt;
use pennant::manifest::parse_yaml;
use serde_json::{Value, json};

use crate::harness::{CommandOutput, TestHub, TestServer, get_shared_members, wait_until};

const WORKER_POOL_PATH: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/policies/custom-kinds/worker-pool.yaml"
);
const EU_PLACEMENT: &str = "placement: {clusterAffinity: {clusterNames: [eu]}}";
const US_PLACEMENT: &str = "placement: {clusterAffinity: {clusterNames: [us]}}";
const EU_US_PLACEMENT: &str = "placement: {clusterAffinity: {clusterNames: [eu, us]}}";

/// Parses `fields` as the entries of a flow-style YAML map.
fn parse_flow_map(fields: &str) -> Value {
    parse_yaml(&format!("{{{fields}}}")).unwrap()
}

fn merge_fields(mut object: Value, fields: &str) -> Value {
    json_patch::merge(&mut object, &parse_flow_map(fields));
    object
}

/// The readiness that a simulated Deployment controller reports for all pods.
#[derive(Clone, Copy)]
enum PodReadiness {
    Ready,
    NotReady,
}

/// A test's namespace on a hub.
struct SchedulingFixture<'a> {
    hub: &'a TestHub,
    namespace: String,
}

impl<'a> SchedulingFixture<'a> {
    /// Uses the hub that is shared by all tests which change neither its Clusters nor its process.
    fn with_shared_hub() -> SchedulingFixture<'static> {
        static HUB: LazyLock<TestHub> = LazyLock::new(TestHub::start_with_members);
        SchedulingFixture::new(&HUB)
    }

    fn new(hub: &'a TestHub) -> Self {
        Self {
            hub,
            namespace: hub.create_namespace("shop"),
        }
    }

    /// Builds an object. `kind` includes the API version, as in `apps/v1/Deployment`.
    fn build_object(&self, kind: &str, name: &str, fields: &str) -> Value {
        let (api_version, kind) = kind.rsplit_once('/').unwrap();
        let metadata = json!({"namespace": self.namespace, "name": name});
        merge_fields(
            json!({"apiVersion": api_version, "kind": kind, "metadata": metadata}),
            fields,
        )
    }

    #[track_caller]
    fn apply_object(&self, kind: &str, name: &str, fields: &str) -> Value {
        self.hub
            .apply_objects(self.build_object(kind, name, fields))
    }

    /// Builds a workload of `kind` in `apps/v1`, with `fields` merged in.
    fn build_workload(&self, kind: &str, name: &str, fields: &str) -> Value {
        let pod = format!(
            "metadata: {{labels: {{app: {name}}}}}, spec: {{containers: [{{name: app, image: 'shop:1'}}]}}"
        );
        let spec =
            format!("spec: {{selector: {{matchLabels: {{app: {name}}}}}, template: {{{pod}}}}}");
        merge_fields(
            self.build_object(&format!("apps/v1/{kind}"), name, &spec),
            fields,
        )
    }

    #[track_caller]
    fn apply_deployment(&self, name: &str, fields: &str) -> Value {
        self.hub
            .apply_objects(self.build_workload("Deployment", name, fields))
    }

    /// Applies a PropagationPolicy that selects each of `objects` by name.
    #[track_caller]
    fn apply_propagation_policy(&self, name: &str, objects: &[&Value], spec: &str) {
        let build_selector = |object: &&Value| {
            json!({
                "apiVersion": object.api_version(),
                "kind": object.kind(),
                "name": object.name(),
            })
        };
        let mut policy = self.build_object(
            "policy.karmada.io/v1alpha1/PropagationPolicy",
            name,
            &format!("spec: {{{spec}}}"),
        );
        policy["spec"]["resourceSelectors"] = objects.iter().map(build_selector).collect();
        self.hub.apply_objects(policy);
    }

    /// Applies an OverridePolicy with `rules` that selects every Deployment.
    #[track_caller]
    fn apply_override_policy(&self, rules: &str) {
        let spec = format!(
            "spec: {{resourceSelectors: [{{apiVersion: apps/v1, kind: Deployment}}], \
             overrideRules: [{rules}]}}"
        );
        self.apply_object("policy.karmada.io/v1alpha1/OverridePolicy", "patch", &spec);
    }

    fn run_pennant(&self, arguments: &str) -> CommandOutput {
        self.hub
            .run_pennant(&[arguments.split(' ').collect(), vec!["-n", &self.namespace]].concat())
    }

    fn run_kubectl(&self, arguments: &str) -> CommandOutput {
        self.hub
            .run_kubectl(&[arguments.split(' ').collect(), vec!["-n", &self.namespace]].concat())
    }

    /// Waits until `template` is applied to all its target clusters.
    #[track_caller]
    fn wait_until_applied(&self, template: &Value) {
        self.run_pennant(&format!(
            "wait --for applied --timeout 90s {}/{}",
            template.kind(),
            template.name()
        ))
        .expect_success();
    }

    fn get_member_object(&self, member: &TestServer, template: &Value) -> Option<Value> {
        member.get_object(template.kind(), &self.namespace, template.name())
    }

    /// Waits until the object of `template` on `server` has `expected` at `pointer`, and returns
    /// it.
    #[track_caller]
    fn wait_for_field(
        &self,
        server: &TestServer,
        template: &Value,
        pointer: &str,
        expected: impl Into<Value>,
    ) -> Value {
        let expected = expected.into();
        server.wait_for_object(template.kind(), &self.namespace, template.name(), |live| {
            *live.pointer(pointer).unwrap_or(&Value::Null) == expected
        })
    }

    /// The shared members that have `template`, with their replica counts, as `eu=2 us=1`.
    fn format_distribution(&self, template: &Value) -> String {
        let describe_member = |member: &TestServer| {
            let replicas = self.get_member_object(member, template)?["spec"]["replicas"].as_i64();
            Some(
                member.name().to_owned()
                    + &replicas
                        .map(|count| format!("={count}"))
                        .unwrap_or_default(),
            )
        };
        get_shared_members()
            .iter()
            .filter_map(describe_member)
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[track_caller]
    fn wait_for_distribution(&self, template: &Value, expected: &str) {
        wait_until(
            &format!("the distribution of {} is {expected:?}", template.name()),
            || match self.format_distribution(template) {
                actual if actual == expected => Ok(()),
                actual => Err(format!(
                    "the distribution is {actual:?}, and the binding is {:#?}",
                    self.get_binding(template)
                )),
            },
        );
    }

    fn get_binding(&self, template: &Value) -> Option<ResourceBinding> {
        let [name, _] = pennant::api::binding::compute_binding_names(&template.to_key());
        let object = self
            .hub
            .get_object("ResourceBinding", &self.namespace, &name)?;
        Some(ResourceBinding::from_object(&object).unwrap())
    }

    /// Waits until `template` has `state` on `cluster`, and returns the status message.
    #[track_caller]
    fn wait_for_sync_state(&self, template: &Value, cluster: &str, state: SyncState) -> String {
        wait_until(
            &format!("{} is {state:?} on {cluster}", template.name()),
            || {
                let status = self.get_binding(template).unwrap_or_default().status;
                let group = status
                    .get_by_cluster(cluster)
                    .filter(|group| group.state == state);
                group
                    .map(|group| group.message.clone())
                    .ok_or_else(|| format!("{status:#?}"))
            },
        )
    }

    /// Simulates the Deployment controller of `member` by writing the status of `template` there.
    #[track_caller]
    fn write_deployment_status(
        &self,
        member: &TestServer,
        template: &Value,
        readiness: PodReadiness,
    ) {
        let live = member.wait_for_object("Deployment", &self.namespace, template.name(), |_| true);
        let replicas = &live["spec"]["replicas"];
        let ready_replicas = match readiness {
            PodReadiness::Ready => replicas.clone(),
            PodReadiness::NotReady => json!(0),
        };
        let status = json!({
            "observedGeneration": live.generation(),
            "replicas": replicas,
            "updatedReplicas": replicas,
            "readyReplicas": ready_replicas,
            "availableReplicas": ready_replicas,
        });
        member.patch_status("Deployment", &self.namespace, template.name(), status);
    }
}

impl Drop for SchedulingFixture<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let prefix = format!("{}/", self.namespace);
            for line in self
                .hub
                .read_log()
                .lines()
                .filter(|line| line.contains(&prefix))
            {
                eprintln!("{line}");
            }
        }
    }
}
