//! An in-memory hub and five members, which run the real planner and rollout store.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::{SignedDuration, Timestamp};
use ring::hmac;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::binding::{RemovalAction, ResourceBinding};
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::rollout::{
    Rollout, RolloutAction, RolloutRequest, RolloutSpec, RolloutStatus, WaveApprovals,
};
use crate::propagation::plan;
use crate::propagation::plan::{
    BindingTrust, DependencyIndex, ObservedState, PlanContext, PlanInput, RenderGroup,
    ResourceTemplate,
};
use crate::propagation::rollout::{
    RemovalGuard, RevisionGate, RevisionHealth, RolloutHealthSource, RolloutStore, RolloutWrite,
    decode_page, decode_snapshot, encode_page, encode_snapshot, is_page_id,
};

pub(crate) const CLUSTERS: [&str; 5] = ["a", "b", "c", "d", "e"];
/// The index of each cluster's wave under the default policy.
pub(crate) const WAVE_INDICES: [usize; 5] = [0, 1, 1, 2, 2];
pub(crate) const SOAK_DURATION: SignedDuration = SignedDuration::from_secs(30);
const POD_STARTUP_DELAY: SignedDuration = SignedDuration::from_secs(3);

/// A workload's image and the value in its Secret.
pub(crate) type WorkloadVersion = (String, String);

pub(crate) fn build_deployment(name: &str, image: &str, secret: &str) -> Value {
    let container =
        json!({"name": "app", "image": image, "envFrom": [{"secretRef": {"name": secret}}]});
    let spec = json!({"replicas": 1, "template": {"spec": {"containers": [container]}}});
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"namespace": "shop", "name": name},
        "spec": spec,
    })
}

pub(crate) fn build_secret(name: &str, value: &str) -> Value {
    let metadata = json!({"namespace": "shop", "name": name});
    let data = json!({"value": STANDARD.encode(value)});
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data})
}

fn build_policy(api_version: &str, kind: &str, selected_kind: &str, mut spec: Value) -> Value {
    let version = if selected_kind == "Secret" {
        "v1"
    } else {
        "apps/v1"
    };
    spec["resourceSelectors"] = json!([{"apiVersion": version, "kind": selected_kind}]);
    let metadata = json!({"namespace": "shop", "name": "all"});
    json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})
}

fn build_cluster(name: &str, spec: Value) -> Value {
    json!({
        "apiVersion": "cluster.karmada.io/v1alpha1",
        "kind": "Cluster",
        "metadata": {"name": name},
        "spec": spec,
    })
}

fn build_rollout_store() -> RolloutStore {
    RolloutStore::new(hmac::Key::new(hmac::HMAC_SHA256, b"key"))
}

pub(crate) struct RolloutModel {
    pub(crate) now: Timestamp,
    pub(crate) unreachable_clusters: BTreeSet<&'static str>,
    /// The clusters whose probe or watch is failing, and that are not reported as not ready.
    pub(crate) unobserved_clusters: BTreeSet<&'static str>,
    /// The clusters that answer no probe, although none has failed yet.
    pub(crate) hung_clusters: BTreeSet<&'static str>,
    /// The clusters whose objects are newer than the hub, and are therefore not written.
    pub(crate) suspended_clusters: BTreeSet<&'static str>,
    /// Whether the message of an unhealthy cluster has its name.
    pub(crate) has_distinct_messages: bool,
    /// The namespace in which a Rollout write never completes.
    pub(crate) unresponsive_namespace: Option<&'static str>,
    /// The number of plans that were computed.
    pub(crate) plan_count: usize,
    /// The size of all Rollouts and Secrets that were written.
    pub(crate) written_bytes: usize,
    wall_offset: SignedDuration,
    /// Returns whether the next Rollout write fails.
    pub(crate) should_drop_write: Box<dyn FnMut() -> bool>,
    pub(crate) store: RolloutStore,
    pub(crate) stored_rollouts: BTreeMap<ObjectKey, Rollout>,
    pub(crate) snapshot_secrets: BTreeMap<String, Vec<Value>>,
    pub(crate) rollout_deletion_count: usize,
    context: PlanContext,
    removal_guard: RemovalGuard,
    dependency_index: DependencyIndex,
    templates: BTreeMap<ObjectKey, ResourceTemplate>,
    bindings: BTreeMap<ObjectKey, ResourceBinding>,
    dirty_templates: BTreeSet<ObjectKey>,
    dispatched_groups: BTreeMap<ObjectKey, Vec<RenderGroup>>,
    /// Each member object with the time of its last write, by cluster and key.
    member_objects: BTreeMap<(String, ObjectKey), (Value, Timestamp)>,
}

impl RolloutModel {
    /// A model with no templates, and the default rollout policy merged with `spec`.
    pub(crate) fn new(spec: Value) -> Self {
        let mut model = Self::with_no_rollout_policy();
        model.apply_rollout_policy(spec);
        model
    }

    /// As [`Self::new`], with a Deployment and its Secret applied on every member before the
    /// policy.
    pub(crate) fn with_converged_workload(spec: Value) -> Self {
        let mut model = Self::with_no_rollout_policy();
        model.apply_object(build_secret("settings", "s1"));
        model.apply_object(build_deployment("web", "v1", "settings"));
        model.advance_time(60);
        model.apply_rollout_policy(spec);
        model.advance_time(60);
        model
    }

    pub(crate) fn with_no_rollout_policy() -> Self {
        let mut model = Self {
            now: Timestamp::UNIX_EPOCH,
            unreachable_clusters: BTreeSet::new(),
            unobserved_clusters: BTreeSet::new(),
            hung_clusters: BTreeSet::new(),
            suspended_clusters: BTreeSet::new(),
            has_distinct_messages: false,
            unresponsive_namespace: None,
            plan_count: 0,
            written_bytes: 0,
            wall_offset: SignedDuration::ZERO,
            should_drop_write: Box::new(|| false),
            store: build_rollout_store(),
            stored_rollouts: BTreeMap::new(),
            snapshot_secrets: BTreeMap::new(),
            rollout_deletion_count: 0,
            context: PlanContext::default(),
            removal_guard: RemovalGuard::default(),
            dependency_index: DependencyIndex::default(),
            templates: BTreeMap::new(),
            bindings: BTreeMap::new(),
            dirty_templates: BTreeSet::new(),
            dispatched_groups: BTreeMap::new(),
            member_objects: BTreeMap::new(),
        };
        for name in CLUSTERS {
            model.apply_object(build_cluster(name, json!({})));
        }
        model.removal_guard.complete_initial_sync();
        model.set_placement(&CLUSTERS, None);
        model
    }

    pub(crate) fn apply_rollout_policy(&mut self, changes: Value) -> Value {
        let mut spec = json!({"progressDeadline": "1m", "waves": [
            {"name": "canary", "clusters": {"clusterNames": ["a"]}, "soak": format!("{SOAK_DURATION:#}")},
            {"name": "middle", "clusters": {"clusterNames": ["b", "c"]}, "maxConcurrent": 1},
            {"name": "last", "approval": true},
        ]});
        json_patch::merge(&mut spec, &changes);
        let object = build_policy("pennant.dev/v1alpha1", "RolloutPolicy", "Deployment", spec);
        self.apply_object(object.clone());
        object
    }

    pub(crate) fn set_placement(&mut self, clusters: &[&str], scheduling: Option<&str>) {
        let scheduling = scheduling.map(|scheduling_type| {
            json!({
                "replicaSchedulingType": scheduling_type,
                "replicaDivisionPreference": "Weighted",
            })
        });
        let placement =
            json!({"clusterAffinity": {"clusterNames": clusters}, "replicaScheduling": scheduling});
        let spec = json!({"propagateDeps": true, "placement": placement});
        self.apply_object(build_policy(
            "policy.karmada.io/v1alpha1",
            "PropagationPolicy",
            "Deployment",
            spec,
        ));
    }

    pub(crate) fn suspend_cluster(&mut self, cluster: &str) {
        let suspension = json!({"dispatchingOnClusters": {"clusterNames": [cluster]}});
        let spec = json!({"propagateDeps": true, "placement": {}, "suspension": suspension});
        self.apply_object(build_policy(
            "policy.karmada.io/v1alpha1",
            "PropagationPolicy",
            "Deployment",
            spec,
        ));
    }

    /// Taints `source` and changes the placement to `target`, with `purgeMode: Directly`.
    pub(crate) fn evict_with_direct_purge(&mut self, source: &str, target: &str) {
        let spec = json!({"taints": [{"key": "maintenance", "effect": "NoExecute"}]});
        self.context
            .insert_object(&build_cluster(source, spec))
            .unwrap();
        let placement = json!({"clusterAffinity": {"clusterNames": [target]}});
        let failover = json!({"cluster": {"purgeMode": "Directly"}});
        let spec = json!({"propagateDeps": true, "placement": placement, "failover": failover});
        self.apply_object(build_policy(
            "policy.karmada.io/v1alpha1",
            "PropagationPolicy",
            "Deployment",
            spec,
        ));
    }

    pub(crate) fn join_clusters(&mut self, names: impl Iterator<Item = String>) {
        for name in names {
            self.context
                .insert_object(&build_cluster(&name, json!({})))
                .unwrap();
        }
    }

    pub(crate) fn unjoin_cluster(&mut self, cluster: &str) {
        self.context
            .remove_object(&crate::api::CLUSTER.build_key("", cluster));
    }

    pub(crate) fn apply_override_policy(&mut self, kind: &str, rules: Value) {
        self.apply_object(build_policy(
            "policy.karmada.io/v1alpha1",
            "OverridePolicy",
            kind,
            json!({"overrideRules": rules}),
        ));
    }

    pub(crate) fn apply_object(&mut self, object: Value) {
        if PlanContext::is_context_kind(&object.to_key()) {
            let result = self.context.insert_object(&object);
            assert!(
                result.is_ok() || object.kind() == "RolloutPolicy",
                "{result:?}"
            );
        } else {
            self.templates
                .insert(object.to_key(), ResourceTemplate::new(object));
        }
        self.plan_all_templates();
    }

    /// Applies `templates`, and plans only those and the templates that they affect.
    pub(crate) fn apply_templates(&mut self, templates: impl IntoIterator<Item = Value>) {
        for object in templates {
            self.dirty_templates.insert(object.to_key());
            self.templates
                .insert(object.to_key(), ResourceTemplate::new(object));
        }
        self.plan_dirty_templates();
    }

    /// Deletes `objects` while the hub is down, and restarts it.
    pub(crate) fn restart_hub_without(&mut self, objects: &[&Value]) {
        for object in objects {
            self.context.remove_object(&object.to_key());
            self.templates.remove(&object.to_key());
        }
        self.restart_hub();
    }

    /// Moves the wall clock alone, as a clock step or a suspension of the hub does.
    pub(crate) fn step_wall_clock(&mut self, seconds: i64) {
        self.wall_offset += SignedDuration::from_secs(seconds);
        self.store.set_wall_offset(self.wall_offset);
    }

    pub(crate) fn delete_object(&mut self, object: &Value) {
        self.context.remove_object(&object.to_key());
        self.templates.remove(&object.to_key());
        self.plan_all_templates();
    }

    /// Discards all in-memory state, and reloads the stored state.
    pub(crate) fn restart_hub(&mut self) {
        self.store = build_rollout_store();
        self.removal_guard = RemovalGuard::default();
        self.removal_guard.complete_initial_sync();
        self.dispatched_groups.clear();
        self.store.set_wall_offset(self.wall_offset);
        for rollout in self.stored_rollouts.values() {
            if let Ok(rollout) = self.store.decode_rollout(&rollout.to_manifest()) {
                self.store.load_rollout(rollout);
            }
        }
        for (id, chunks) in &self.snapshot_secrets {
            if is_page_id(id) {
                self.store
                    .insert_stored_page(Arc::new(decode_page(chunks).unwrap()));
                continue;
            }
            match decode_snapshot(chunks) {
                Ok(snapshot) => self.store.insert_stored_snapshot(Arc::new(snapshot)),
                Err(error) => self.store.record_snapshot_error(id, error),
            }
        }
        for object in self.store.take_completed_rollouts() {
            if let Ok(rollout) = self.store.decode_rollout(&object) {
                self.store.load_rollout(rollout);
            }
        }
        self.dirty_templates
            .extend(self.templates.keys().chain(self.bindings.keys()).cloned());
        self.run_until_idle();
    }

    pub(crate) fn update_rollout_specs(
        &mut self,
        change: impl Fn(&mut RolloutSpec, &RolloutStatus),
    ) {
        for rollout in self.stored_rollouts.values_mut() {
            change(&mut rollout.spec, &rollout.status);
            self.store
                .load_rollout(self.store.resolve_pages(rollout.clone()).unwrap());
        }
    }

    pub(crate) fn approve_last_wave(&mut self) {
        self.update_rollout_specs(|spec, status| {
            spec.approved = WaveApprovals {
                revision: status.revision,
                waves: vec!["last".into()],
            }
        });
    }

    pub(crate) fn request_action(&mut self, action: RolloutAction, revision: u64) {
        self.update_rollout_specs(|spec, status| {
            spec.request = Some(RolloutRequest {
                id: status.last_request + 1,
                action,
                revision,
            })
        });
    }

    /// Advances the clock by `seconds`, and runs at each deadline on the way.
    pub(crate) fn advance_time(&mut self, seconds: i64) {
        let end = self.now + SignedDuration::from_secs(seconds);
        self.run_until_idle();
        while self.now < end {
            self.advance_to_next_event(end);
        }
    }

    pub(crate) fn advance_to_next_event(&mut self, limit: Timestamp) {
        let startup_times = self
            .member_objects
            .values()
            .map(|(_, written_at)| *written_at + POD_STARTUP_DELAY)
            .filter(|time| *time > self.now);
        self.now = startup_times
            .chain(self.store.get_next_deadline())
            .chain(self.removal_guard.get_next_deadline())
            .fold(limit, Timestamp::min)
            .max(self.now);
        self.run_until_idle();
    }

    pub(crate) fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let end = self.now + SignedDuration::from_hours(1);
        while !is_done(self) {
            assert!(self.now < end, "{:#?}", self.stored_rollouts);
            self.advance_to_next_event(end);
        }
    }

    /// Approves the last wave, and advances the clock until every wave can have completed.
    pub(crate) fn finish_rollout(&mut self) {
        self.advance_time(10);
        self.approve_last_wave();
        self.advance_time(300);
    }

    pub(crate) fn get_status(&self) -> &RolloutStatus {
        &self.stored_rollouts[&build_deployment("web", "", "").to_key()].status
    }

    pub(crate) fn list_member_objects(&self, cluster: &str) -> Vec<String> {
        self.member_objects
            .keys()
            .filter(|(name, _)| name == cluster)
            .map(|(_, key)| key.to_string())
            .collect()
    }

    /// The status of the only Rollout.
    #[track_caller]
    pub(crate) fn get_only_status(&self) -> &RolloutStatus {
        assert_eq!(self.stored_rollouts.len(), 1, "{:#?}", self.stored_rollouts);
        &self.stored_rollouts.values().next().unwrap().status
    }

    pub(crate) fn count_member_objects(&self) -> usize {
        self.member_objects.len()
    }

    /// The concatenated names of the clusters that have the object whose key displays as `key`.
    pub(crate) fn list_clusters(&self, key: &str) -> String {
        self.member_objects
            .keys()
            .filter(|(_, object_key)| object_key.to_string() == key)
            .map(|(cluster, _)| cluster.as_str())
            .collect()
    }

    /// The concatenated names of the clusters to which a manifest of `template` is dispatched.
    pub(crate) fn list_dispatch_targets(&self, template: &Value) -> String {
        let groups = self.dispatched_groups[&template.to_key()]
            .iter()
            .filter(|group| !group.manifests().is_empty());
        groups
            .flat_map(RenderGroup::iter_cluster_names)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect()
    }

    /// Whether `cluster` has a Deployment whose pods have started and do not crash.
    pub(crate) fn has_healthy_workload(&self, cluster: &str) -> bool {
        self.member_objects
            .iter()
            .any(|((name, key), (_, written_at))| {
                name == cluster
                    && key.kind() == "Deployment"
                    && *written_at + POD_STARTUP_DELAY <= self.now
                    && !self.is_crashing(key, cluster)
            })
    }

    fn is_crashing(&self, workload: &ObjectKey, cluster: &str) -> bool {
        let (image, value) = self.get_workload_version(workload.name(), cluster);
        image.starts_with("bad") || value.starts_with("bad") || value.is_empty()
    }

    pub(crate) fn get_member_object(&self, cluster: &str, template: &Value) -> &Value {
        self.member_objects
            .get(&(cluster.to_owned(), template.to_key()))
            .map_or(&Value::Null, |(object, _)| object)
    }

    fn get_container(&self, name: &str, cluster: &str) -> &Value {
        &self.get_member_object(cluster, &build_deployment(name, "", ""))["spec"]["template"]["spec"]
            ["containers"][0]
    }

    pub(crate) fn list_images(&self) -> [&str; 5] {
        CLUSTERS.map(|cluster| {
            self.get_container("web", cluster)["image"]
                .as_str()
                .unwrap_or_default()
        })
    }

    pub(crate) fn list_replicas(&self) -> [i64; 5] {
        CLUSTERS.map(|cluster| {
            self.get_member_object(cluster, &build_deployment("web", "", ""))["spec"]["replicas"]
                .as_i64()
                .unwrap_or(0)
        })
    }

    pub(crate) fn get_web_version(&self, cluster: &str) -> WorkloadVersion {
        self.get_workload_version("web", cluster)
    }

    pub(crate) fn get_workload_version(&self, name: &str, cluster: &str) -> WorkloadVersion {
        let to_string = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let container = self.get_container(name, cluster);
        let secret = self.get_member_object(
            cluster,
            &build_secret(
                &to_string(&container["envFrom"][0]["secretRef"]["name"]),
                "",
            ),
        );
        (
            to_string(&container["image"]),
            String::from_utf8(
                STANDARD
                    .decode(to_string(&secret["data"]["value"]))
                    .unwrap(),
            )
            .unwrap(),
        )
    }

    fn plan_all_templates(&mut self) {
        self.dirty_templates
            .extend(self.templates.keys().chain(self.bindings.keys()).cloned());
        self.plan_dirty_templates();
    }

    fn plan_dirty_templates(&mut self) {
        self.dirty_templates
            .extend(self.store.dirty_templates.drain(..));
        while let Some(key) = self.dirty_templates.pop_last() {
            self.reconcile_template(&key);
            self.dirty_templates
                .extend(self.store.dirty_templates.drain(..));
        }
        for (key, groups) in &self.dispatched_groups {
            for (group, cluster) in groups
                .iter()
                .flat_map(|group| group.clusters.iter().map(move |cluster| (group, cluster)))
            {
                let object_key = (cluster.name.clone(), key.clone());
                for object in group
                    .manifests()
                    .iter()
                    .filter(|_| !self.unreachable_clusters.contains(cluster.name.as_str()))
                    .filter(|_| !self.suspended_clusters.contains(cluster.name.as_str()))
                {
                    let object = object.parse_object();
                    if self
                        .member_objects
                        .get(&object_key)
                        .is_none_or(|(actual, _)| *actual != object)
                    {
                        self.member_objects
                            .insert(object_key.clone(), (object, self.now));
                    }
                }
            }
        }
    }

    fn reconcile_template(&mut self, key: &ObjectKey) {
        self.plan_count += 1;
        let prior = self.bindings.get(key);
        let now = self.now;
        let get_dispatched_groups = || self.dispatched_groups.get(key).cloned();
        let get_observed_state = |cluster: &str| {
            let is_deleted = !self
                .member_objects
                .contains_key(&(cluster.to_owned(), key.clone()));
            ObservedState {
                deleted_objects: is_deleted.then(|| key.clone()).into_iter().collect(),
                ..ObservedState::default()
            }
        };
        let mut gate = RevisionGate::new(
            &self.store,
            &self.removal_guard,
            key,
            &get_dispatched_groups,
        );
        let plan = match (self.templates.get(key), prior) {
            (Some(template), _) => {
                let dependent_demand = &self
                    .dependency_index
                    .compute_demand(template.as_selector_target());
                let input = PlanInput {
                    template,
                    prior_binding: prior,
                    dependent_demand,
                    crd_uid: "",
                    get_observed_state: &get_observed_state,
                    now,
                };
                plan::plan_template_with_gate(&mut gate, &self.context, &input)
            }
            (None, Some(prior)) => {
                plan::plan_deletion(&mut gate, &self.context, prior, None, &get_observed_state)
            }
            (None, None) => return self.store.record_gate_output(key, None, || now),
        };
        let output = gate.output;
        self.store.record_gate_output(key, output, || now);
        if plan.binding.is_none() {
            self.store.record_gate_output(key, None, || now);
        }
        self.removal_guard
            .record_binding(key, plan.binding.as_ref(), || now);
        let dependencies = self.dependency_index.update_dependent(
            key,
            plan.binding.as_ref(),
            BindingTrust::Trusted,
        );
        self.dirty_templates
            .extend(dependencies.iter().map(|object| object.to_key("shop")));
        for removal in plan.binding.iter().flat_map(|spec| &spec.pending_removals) {
            for cluster in removal
                .clusters
                .iter()
                .filter(|_| removal.decision.action == RemovalAction::Delete)
            {
                self.dirty_templates.extend(
                    self.member_objects
                        .remove(&(cluster.clone(), key.clone()))
                        .map(|_| key.clone()),
                );
            }
        }
        self.bindings.remove(key);
        let metadata = json!({"namespace": key.namespace()});
        let binding = |spec| {
            ResourceBinding::deserialize(json!({"metadata": metadata, "spec": spec})).unwrap()
        };
        self.bindings
            .extend(plan.binding.map(|spec| (key.clone(), binding(spec))));
        self.dispatched_groups.insert(key.clone(), plan.groups);
        self.store.record_dispatch(key);
    }

    /// Reconciles until no work is due at the current time.
    pub(crate) fn run_until_idle(&mut self) {
        for round in 0.. {
            assert!(
                round < 50,
                "the model is not idle after 50 rounds: {:#?}",
                self.stored_rollouts
            );
            for key in self.templates.keys() {
                self.store.enqueue_rollout(key);
            }
            let mut store = std::mem::replace(&mut self.store, build_rollout_store());
            let changes = store.reconcile_due_rollouts(&self.context, self, self.now);
            self.store = store;
            let mut has_written = false;
            let actual = self.member_objects.clone();
            for write in changes.writes {
                has_written |= self.write_rollout(write);
            }
            for rollout in changes.deletions {
                self.rollout_deletion_count += 1;
                self.stored_rollouts.remove(&rollout.get_root_key());
                self.store.handle_rollout_deleted(&rollout.get_root_key());
                self.store.record_request_success(&rollout.get_root_key());
            }
            if self
                .removal_guard
                .get_next_deadline()
                .is_some_and(|time| time <= self.now)
            {
                self.dirty_templates
                    .extend(self.removal_guard.evaluate_removals(50).0);
            }
            self.plan_dirty_templates();
            if !has_written
                && actual == self.member_objects
                && self
                    .store
                    .get_next_deadline()
                    .is_none_or(|time| time > self.now)
            {
                break;
            }
        }
        for id in self.store.evict_unreferenced_secrets([].iter()) {
            self.snapshot_secrets.remove(&id);
            self.store.finish_secret_deletion(&id);
        }
    }

    /// Returns whether the Rollout was stored.
    fn write_rollout(&mut self, mut write: RolloutWrite) -> bool {
        let root_key = write.rollout.get_root_key();
        if self.unresponsive_namespace == Some(root_key.namespace()) {
            return false;
        }
        let mut secrets = Vec::new();
        for snapshot in write.snapshots {
            secrets.push((snapshot.id.clone(), encode_snapshot(&snapshot)));
            self.store.insert_stored_snapshot(snapshot);
        }
        for page in write.pages {
            secrets.push((page.id.clone(), encode_page(&page)));
            self.store.insert_stored_page(page);
        }
        let chunks = secrets.iter().flat_map(|(_, chunks)| chunks);
        self.written_bytes += chunks.map(|chunk| chunk.to_string().len()).sum::<usize>();
        self.snapshot_secrets.extend(secrets);
        if (self.should_drop_write)() {
            self.store
                .set_write_error(&root_key, Some("the write was dropped"));
            self.store
                .record_request_failure(&root_key, self.now + SignedDuration::from_secs(2));
            return false;
        }
        write.rollout.metadata.resource_version = "1".into();
        let manifest = write.rollout.to_manifest();
        self.written_bytes += manifest.to_string().len();
        let stored_rollout = Rollout::deserialize(manifest).unwrap();
        self.store
            .load_rollout(self.store.resolve_pages(stored_rollout.clone()).unwrap());
        self.store.record_request_success(&root_key);
        self.stored_rollouts.insert(root_key, stored_rollout);
        true
    }
}

impl RolloutHealthSource for RolloutModel {
    fn get_health(&self, template: &ObjectKey, cluster: &str) -> RevisionHealth {
        let group = self
            .dispatched_groups
            .get(template)
            .into_iter()
            .flatten()
            .find(|group| group.contains_cluster(cluster));
        let desired = group
            .and_then(|group| group.manifests().first())
            .map(|object| object.parse_object());
        let message = match self
            .member_objects
            .get(&(cluster.to_owned(), template.clone()))
        {
            _ if self.unreachable_clusters.contains(cluster) => "the member is unreachable",
            _ if self.suspended_clusters.contains(cluster) => {
                return RevisionHealth::Suspended("the member is newer".into());
            }
            _ if self.unobserved_clusters.contains(cluster) => return RevisionHealth::Unobserved,
            actual if actual.map(|(object, _)| object) != desired.as_ref() => {
                return RevisionHealth::Unknown;
            }
            _ if template.kind() != "Deployment" => return RevisionHealth::Healthy,
            _ if self.is_crashing(template, cluster) => "the pods crash",
            Some((_, written_at)) if *written_at + POD_STARTUP_DELAY <= self.now => {
                return RevisionHealth::Healthy;
            }
            _ => "the pods are starting",
        };
        RevisionHealth::Unhealthy(if self.has_distinct_messages {
            format!("{message} on {cluster}")
        } else {
            message.into()
        })
    }

    fn get_probe_age(&self, cluster: &str) -> Option<SignedDuration> {
        (!self.hung_clusters.contains(cluster)).then_some(SignedDuration::ZERO)
    }

    fn is_plan_outdated(&self, _template: &ObjectKey) -> bool {
        false
    }

    fn is_template_deleted(&self, template: &ObjectKey) -> bool {
        !self.templates.contains_key(template)
    }

    fn has_binding(&self, template: &ObjectKey) -> bool {
        self.bindings.contains_key(template)
    }
}
