//! Tests of [`HubState`] on a manual clock, with the test in the role of the API server and the
//! members.

mod barrier;
mod bindings;
mod clusters;
mod databases;
mod early_edits;
mod isolation;
mod policies;
mod removal_guard;
mod statuses;
mod watches;

use std::collections::{BTreeMap, HashMap};

use http::StatusCode;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::*;
use crate::api::KnownResource;
use crate::api::binding::{ResourceBinding, SyncState};
use crate::api::labels::CLUSTER_NAMESPACE;
use crate::api::object::ObjectExt;
use crate::propagation::plan::ResourceTemplate;
use crate::propagation::sync::{ObjectSyncStatus, Work};
use crate::runtime::client::{Error, WatcherEvent};
use crate::runtime::watch_registry::{WatchCommand, WatchMessage};

const FAILURE_THRESHOLD_TIMEOUT: Duration = Duration::from_secs(15);

/// Removes the effects that match a pattern from a [`HubFixture`], and maps each to a value.
macro_rules! take_effects {
    ($hub:expr, $pattern:pat => $value:expr) => {{
        let mut values = Vec::new();
        for effect in std::mem::take(&mut $hub.environment.effects) {
            match effect {
                $pattern => values.push($value),
                other => $hub.environment.effects.push(other),
            }
        }
        values
    }};
}
use take_effects;

struct RecordingEnvironment {
    now: HubTime,
    member_request_count: usize,
    inline_cpu_quota: Duration,
    effects: Vec<HubEffect>,
    /// The epoch of each running watch.
    watch_epochs: HashMap<HubWatchKey, u64>,
}

impl HubEnvironment for RecordingEnvironment {
    fn read_clock(&self) -> HubTime {
        self.now
    }

    fn read_member_request_count(&self) -> usize {
        self.member_request_count
    }

    fn get_core_count(&self) -> usize {
        2
    }

    fn get_inline_cpu_quota(&self) -> Duration {
        self.inline_cpu_quota
    }

    fn record_reconcile_duration(&self, _: Duration) {}

    fn execute_effects(&mut self, effects: Vec<HubEffect>) {
        for effect in effects {
            match effect {
                HubEffect::ControlWatch(WatchCommand::Start { key, epoch, .. }) => {
                    _ = self.watch_epochs.insert(key, epoch)
                }
                HubEffect::ControlWatch(WatchCommand::Stop { key }) => {
                    _ = self.watch_epochs.remove(&key)
                }
                other => self.effects.push(other),
            }
        }
    }
}

struct HubFixture {
    state: HubState,
    environment: RecordingEnvironment,
    /// The resource version of each object on the API server, except bindings.
    stored_versions: BTreeMap<ObjectKey, u64>,
    last_version: u64,
}

impl HubFixture {
    /// A synced standby with the ready Cluster `eu`, and a policy that propagates the ConfigMaps of
    /// `shop` to all clusters.
    fn new_standby() -> Self {
        let mut hub = Self::new_without_bindings();
        hub.send_empty_list(HubWatchKey::Resource(api::RESOURCE_BINDING));
        hub
    }

    /// The same before the ResourceBindings are listed.
    fn new_without_bindings() -> Self {
        let identity = HubIdentity {
            id: "hub".into(),
            hash_key: "key".into(),
            cluster_uid: "hub-uid".into(),
        };
        let (state, effects) = HubState::new(&identity, 50, FAILURE_THRESHOLD_TIMEOUT);
        let now = HubTime {
            instant: Instant::now(),
            timestamp: Timestamp::constant(1_800_000_000, 0),
        };
        let mut environment = RecordingEnvironment {
            now,
            member_request_count: 0,
            inline_cpu_quota: Duration::MAX,
            effects: Vec::new(),
            watch_epochs: HashMap::new(),
        };
        environment.execute_effects(effects);
        let mut hub = Self {
            state,
            environment,
            stored_versions: BTreeMap::new(),
            last_version: 0,
        };
        for key in hub
            .environment
            .watch_epochs
            .keys()
            .filter(|key| **key != HubWatchKey::Resource(api::RESOURCE_BINDING))
            .cloned()
            .collect::<Vec<_>>()
        {
            hub.send_empty_list(key);
        }
        hub.apply_object(build_cluster("eu"));
        hub.apply_object(build_propagation_policy("configmaps", "ConfigMap"));
        hub.send_watch_event(
            build_template_watch_key(api::CONFIG_MAP),
            HubWatchEvent::ResourceResolved(Ok(Some(api::CONFIG_MAP.into()))),
        );
        hub.send_empty_list(build_template_watch_key(api::CONFIG_MAP));
        hub
    }

    /// The same as the leader, with no effect recorded yet.
    fn new_leader() -> Self {
        let mut hub = Self::new_standby();
        hub.send_event(HubEvent::LeadershipAcquired);
        hub.environment.effects.clear();
        hub
    }

    /// Handles `event` and runs a pass, as the event loop does.
    fn send_event(&mut self, event: HubEvent) {
        self.environment.process_event(&mut self.state, event);
        run_pass(&mut self.state, &mut self.environment);
    }

    /// Runs a pass at each deadline of the state within `duration`, and at no other time.
    fn advance_clock(&mut self, duration: Duration) {
        let end = self.environment.now.instant + duration;
        for _ in 0..10_000 {
            let now = self.environment.now;
            let deadline = self
                .state
                .get_next_deadline(now)
                .filter(|deadline| *deadline <= end);
            let step = deadline
                .unwrap_or(end)
                .saturating_duration_since(now.instant);
            self.environment.now = HubTime {
                instant: now.instant + step,
                timestamp: now.timestamp + step,
            };
            if deadline.is_none() {
                return;
            }
            run_pass(&mut self.state, &mut self.environment);
        }
        panic!("the deadline of the state does not advance");
    }

    fn advance_millis(&mut self, milliseconds: u64) {
        self.advance_clock(Duration::from_millis(milliseconds));
    }

    fn send_watch_event(&mut self, key: HubWatchKey, event: HubWatchEvent) {
        let epoch = self.environment.watch_epochs[&key];
        self.send_event(HubEvent::WatchMessageReceived(WatchMessage {
            key,
            epoch,
            event,
        }));
    }

    fn send_empty_list(&mut self, key: HubWatchKey) {
        let event = match &key {
            HubWatchKey::Templates(_) => HubWatchEvent::Templates(WatcherEvent::Listed(Vec::new())),
            HubWatchKey::Resource(resource) if BINDING_RESOURCES.contains(resource) => {
                HubWatchEvent::Bindings(WatcherEvent::Listed(Vec::new()))
            }
            _ => HubWatchEvent::Objects(WatcherEvent::Listed(Vec::new())),
        };
        self.send_watch_event(key, event);
    }

    fn allocate_version(&mut self) -> u64 {
        self.last_version += 1;
        self.last_version
    }

    /// Stores `object` on the API server without a watch event, and returns the stored version.
    fn store_object(&mut self, mut object: Value) -> Value {
        let version = self.allocate_version();
        object["metadata"]["resourceVersion"] = version.to_string().into();
        object["metadata"]["uid"] = format!("uid-{}", object.name()).into();
        self.stored_versions.insert(object.to_key(), version);
        object
    }

    /// Sends `object` through the watch of its kind.
    fn send_object_event(&mut self, object: Value, kind: ObjectEventKind) {
        let key = object.to_key();
        let find_resource_key = |watch_key: &&HubWatchKey| match watch_key {
            HubWatchKey::Resource(resource) => resource.matches_key(&key),
            HubWatchKey::Credentials(namespace) => {
                api::SECRET.matches_key(&key) && **namespace == *key.namespace()
            }
            _ => false,
        };
        match self
            .environment
            .watch_epochs
            .keys()
            .find(find_resource_key)
            .cloned()
        {
            Some(watch_key) => {
                self.send_watch_event(watch_key, HubWatchEvent::Objects(kind.build_event(object)))
            }
            None => {
                let watch_key =
                    HubWatchKey::from_template_kind(object.api_version(), object.kind());
                self.send_watch_event(
                    watch_key,
                    HubWatchEvent::Templates(kind.build_event(ResourceTemplate::new(object))),
                );
            }
        }
    }

    fn apply_object(&mut self, object: Value) {
        let stored = self.store_object(object);
        self.send_object_event(stored, ObjectEventKind::Applied);
    }

    fn delete_object(&mut self, object: Value) {
        let deleted = self.store_object(object);
        self.stored_versions.remove(&deleted.to_key());
        self.send_object_event(deleted, ObjectEventKind::Deleted);
    }

    /// Responds to the one pending list of the barrier, and returns the resources that it asked
    /// for.
    fn complete_metadata_list(&mut self) -> Vec<KnownResource> {
        self.respond_to_barrier()
    }

    fn take_binding_writes(&mut self) -> Vec<BindingWrite> {
        take_effects!(self, HubEffect::WriteBinding(write) => *write)
    }

    fn complete_binding_write(&mut self, write: BindingWrite) {
        let mut binding = Box::new(
            self.state
                .cache
                .templates
                .get_binding(&write.template)
                .cloned()
                .unwrap_or_default(),
        );
        binding.metadata.name.clone_from(&write.name);
        binding.metadata.namespace = write.template.namespace().into();
        binding.metadata.uid = format!("uid-{}", write.name);
        binding.metadata.resource_version = self.allocate_version().to_string();
        binding.metadata.generation += 1;
        binding.spec = write.plan.binding.clone().unwrap();
        self.send_event(HubEvent::BindingWritten {
            write: Box::new(write),
            result: Ok(binding),
        });
    }

    fn fail_binding_write(&mut self, write: BindingWrite, code: StatusCode) {
        self.send_event(HubEvent::BindingWritten {
            write: Box::new(write),
            result: Err(build_error(code)),
        });
    }

    /// Creates the ConfigMap `name`, passes the barrier, and returns the write of its binding.
    fn start_propagation(&mut self, name: &str) -> BindingWrite {
        self.apply_object(build_config_map(name, "v1"));
        self.complete_metadata_list();
        expect_one(self.take_binding_writes())
    }

    /// Creates the ConfigMap `name` and its binding, and returns its work on `eu`.
    fn propagate_config_map(&mut self, name: &str) -> Arc<Work> {
        let write = self.start_propagation(name);
        self.complete_binding_write(write);
        expect_one(self.take_works())
    }

    fn take_works(&mut self) -> Vec<Arc<Work>> {
        take_effects!(self, HubEffect::SetWork { work: Some(work), .. } => work)
    }

    /// Reports from `eu` that `work` is applied.
    fn report_work_applied(&mut self, work: &Work) {
        self.report_work_status(work, &ObjectSyncStatus::new(SyncState::Applied, ""));
    }

    fn report_work_status(&mut self, work: &Work, item_status: &ObjectSyncStatus) {
        let objects = work
            .items
            .iter()
            .map(|item| (item.key.clone(), item_status.clone()))
            .collect();
        let status = Arc::new(WorkStatus {
            serial: work.serial,
            objects,
            drift: None,
        });
        self.send_event(HubEvent::WorkStatusesReceived(vec![(
            ("eu".into(), work.template.clone()),
            status,
        )]));
    }

    fn take_status_writes(&mut self) -> Vec<StatusWrite> {
        take_effects!(self, HubEffect::WriteStatuses(write) => *write)
    }

    fn complete_status_write(&mut self, write: StatusWrite) {
        let mut binding = Box::new(
            self.state
                .cache
                .templates
                .get_binding(&write.key)
                .unwrap()
                .clone(),
        );
        binding.metadata.resource_version = self.allocate_version().to_string();
        binding.status = write.binding.unwrap().status;
        self.send_status_response(write.key, Ok(binding));
    }

    fn send_status_response(
        &mut self,
        key: ObjectKey,
        result: Result<Box<ResourceBinding>, Error>,
    ) {
        let response = StatusResponse {
            key,
            binding: Some(result),
            template: None,
            warnings: Vec::new(),
        };
        self.send_event(HubEvent::StatusesWritten(Box::new(response)));
    }

    fn take_warning_reasons(&mut self) -> Vec<String> {
        take_effects!(self, HubEffect::RecordWarning(warning) => warning.event.reason)
    }
}

#[derive(Clone, Copy)]
enum ObjectEventKind {
    Applied,
    Deleted,
}

impl ObjectEventKind {
    fn build_event<T>(self, object: T) -> WatcherEvent<T> {
        match self {
            Self::Applied => WatcherEvent::Applied(object),
            Self::Deleted => WatcherEvent::Deleted(object),
        }
    }
}

#[track_caller]
fn expect_one<T>(mut values: Vec<T>) -> T {
    assert_eq!(values.len(), 1, "expected exactly one value");
    values.remove(0)
}

fn build_error(code: StatusCode) -> Error {
    Error::from_status(code, "injected")
}

fn build_template_watch_key(resource: KnownResource) -> HubWatchKey {
    HubWatchKey::from_template_kind(resource.api_version, resource.kind)
}

fn build_object(resource: KnownResource, namespace: &str, name: &str, mut fields: Value) -> Value {
    fields["apiVersion"] = resource.api_version.into();
    fields["kind"] = resource.kind.into();
    fields["metadata"] = json!({"name": name, "generation": 1});
    if resource.namespaced {
        fields["metadata"]["namespace"] = namespace.into();
    }
    fields
}

fn build_cluster(name: &str) -> Value {
    let spec = json!({
        "syncMode": "Push",
        "apiEndpoint": format!("https://{name}.invalid"),
        "secretRef": {"namespace": CLUSTER_NAMESPACE, "name": name},
    });
    let status = json!({
        "conditions": [{
            "type": "Ready",
            "status": "True",
            "reason": "ClusterReady",
            "lastTransitionTime": "2026-01-01T00:00:00Z",
        }],
        "apiEnablements": [{
            "groupVersion": "v1",
            "resources": [{"name": "configmaps", "kind": "ConfigMap"}],
        }],
    });
    build_object(
        api::CLUSTER,
        "",
        name,
        json!({"spec": spec, "status": status}),
    )
}

/// Propagates every object of the core `kind` in `shop` to all clusters.
fn build_propagation_policy(name: &str, kind: &str) -> Value {
    let spec = json!({"resourceSelectors": [{"apiVersion": "v1", "kind": kind}], "placement": {}});
    build_object(api::PROPAGATION_POLICY, "shop", name, json!({"spec": spec}))
}

/// Adds the label `tier=gold` to the ConfigMap `template_name`.
fn build_override_policy(template_name: &str) -> Value {
    let spec = json!({
        "resourceSelectors": [{"apiVersion": "v1", "kind": "ConfigMap", "name": template_name}],
        "overrideRules": [{
            "overriders": {"labelsOverrider": [{"operator": "add", "value": {"tier": "gold"}}]},
        }],
    });
    build_object(api::OVERRIDE_POLICY, "shop", "tier", json!({"spec": spec}))
}

fn build_config_map(name: &str, value: &str) -> Value {
    build_object(
        api::CONFIG_MAP,
        "shop",
        name,
        json!({"data": {"key": value}}),
    )
}
