//! Drives a worker with constructed events. Its requests are counted, and never sent.

use std::net::TcpListener;

use bytes::Bytes;
use ring::hmac;
use serde_json::{Value, json};

use super::*;
use crate::api::binding::SyncState;
use crate::api::health::ResourceHealth;
use crate::api::object::ObjectExt;
use crate::controller::member::MemberConfig;
use crate::controller::member::apply_response::RequestTarget;
use crate::controller::member::watches::{MemberWatchEvent, WatchedObject};
use crate::controller::member::write::{SyncOutcome, SyncResponse};
use crate::propagation::interpreter::InterpreterRegistry;
use crate::propagation::plan::RenderedManifest;
use crate::propagation::sync::{
    BindingVersion, DesiredState, HashedManifest, ObjectSyncStatus, RetainHook, Work, WorkItem,
};
use crate::runtime::client::{ServedResource, WatcherEvent};
use crate::runtime::queue::QueuePriority;
use crate::runtime::watch_registry::WatchMessage;

/// A worker with one watch, which has been resolved and has not listed.
struct WorkerFixture {
    worker: MemberWorker,
    resource: ServedResource,
    _listener: TcpListener,
}

impl WorkerFixture {
    fn new(api_version: &str, kind: &str) -> Self {
        let config = MemberConfig {
            member_concurrency: 4,
            cluster_status_update_frequency: Duration::from_secs(5),
            cluster_failure_threshold: Duration::from_secs(15),
        };
        let context = MemberContext::new("hub".into(), config, Default::default(), 1);
        let connection = MemberConnection {
            cluster: Arc::default(),
            secret: None,
        };
        let (_, connection) = watch::channel(connection);
        let mut worker =
            MemberWorker::new(context.into(), connection, Arc::default(), Arc::default());
        worker.deletions = DeletionStore::new_empty();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        worker.client = Some(Client::new(kube::Config::new(url.parse().unwrap())).unwrap());
        let resource = ServedResource {
            api_version: api_version.into(),
            kind: kind.into(),
            plural: "objects".into(),
            namespaced: true,
        };
        worker
            .watches
            .ensure_watch(&resource.group_kind(), api_version);
        let mut fixture = Self {
            worker,
            resource: resource.clone(),
            _listener: listener,
        };
        fixture.send_event(MemberWatchEvent::Served(Some(resource)));
        fixture
    }

    fn install_hook(&self, field: &str, script: &str) {
        let target = json!({"apiVersion": self.resource.api_version, "kind": self.resource.kind});
        let customization = json!({
            "apiVersion": "config.karmada.io/v1alpha1",
            "kind": "ResourceInterpreterCustomization",
            "metadata": {"name": "hook"},
            "spec": {"target": target, "customizations": {field: {"luaScript": script}}},
        });
        let mut interpreters = InterpreterRegistry::default();
        interpreters.insert_customization(&customization).unwrap();
        self.worker
            .context
            .interpreters
            .send_replace(interpreters.into());
    }

    fn build_work(&self, name: &str, priority: QueuePriority, prerequisites: &[&Work]) -> Work {
        let object = json!({
            "apiVersion": self.resource.api_version,
            "kind": self.resource.kind,
            "metadata": {"name": name, "namespace": "shop"},
        });
        let rendered = RenderedManifest::new(&object, Default::default());
        let hash_key = hmac::Key::new(hmac::HMAC_SHA256, b"key");
        let desired_state = DesiredState::Apply {
            manifest: HashedManifest::new(rendered.into(), &hash_key).into(),
            prerequisites: prerequisites
                .iter()
                .map(|work| work.template.clone())
                .collect(),
            creation_blocker: None,
        };
        Work {
            template: object.to_key(),
            serial: 1,
            created_at: Instant::now().into(),
            binding_version: BindingVersion::from_annotation("binding/1").unwrap(),
            replaced_at_generation: 0,
            is_high_priority: priority == QueuePriority::High,
            write_guard: Default::default(),
            items: vec![WorkItem {
                key: object.to_key(),
                api_version: self.resource.api_version.clone(),
                desired_state,
            }],
        }
    }

    fn send_work(&mut self, work: Work) -> Arc<Work> {
        let work = Arc::new(work);
        (self.worker.work_channel).send_value(work.template.clone(), Some(work.clone()));
        self.worker.receive_works();
        work
    }

    fn send_event(&mut self, event: MemberWatchEvent) {
        self.worker.handle_watch_message(WatchMessage {
            key: self.resource.group_kind().into(),
            epoch: 1,
            event,
        });
    }

    fn decode_object(&self, object: &Value) -> WatchedObject {
        let ServedResource {
            api_version, kind, ..
        } = &self.resource;
        WatchedObject::from_json(&object.to_string(), api_version, kind, &self.worker.context)
            .unwrap()
    }

    fn send_list(&mut self, objects: &[Value]) {
        let objects = objects
            .iter()
            .map(|object| self.decode_object(object))
            .collect();
        self.send_event(MemberWatchEvent::Changed(WatcherEvent::Listed(objects)));
    }

    fn send_change(
        &mut self,
        to_event: fn(WatchedObject) -> WatcherEvent<WatchedObject>,
        object: &Value,
    ) {
        self.send_event(MemberWatchEvent::Changed(to_event(
            self.decode_object(object),
        )));
    }

    /// Reconciles, and returns the number of requests that this starts.
    fn count_new_requests(&mut self) -> usize {
        self.worker.reconcile_objects();
        self.worker.publish_work_statuses();
        std::mem::take(&mut self.worker.in_flight_requests).len()
    }

    fn send_response(&mut self, work: &Arc<Work>, response: SyncResponse) {
        let request = CompletedRequest {
            target: RequestTarget {
                index: self.worker.objects.find_index(&work.template).unwrap(),
                work: work.clone(),
                item_index: 0,
            },
            permit: self.worker.limiter.start_request(0, Instant::now()),
            retain_hook: RetainHook::Absent,
            is_read: matches!(response, SyncResponse::Decoded(_)),
            result: Ok(response),
        };
        self.worker.handle_completed_request(request);
    }

    /// The statuses that were published since the last call, after a reconcile without a request.
    fn take_statuses(&mut self) -> Vec<ObjectSyncStatus> {
        assert_eq!(self.count_new_requests(), 0);
        let statuses = self.worker.context.work_statuses.take_values();
        statuses
            .into_iter()
            .map(|(_, status)| status.objects[0].1.clone())
            .collect()
    }
}

/// The member object that an apply of `work` produces.
fn build_member_object(work: &Work, resource_version: u64) -> Value {
    let manifest = work.items[0].get_manifest().unwrap();
    let mut object = manifest.add_ownership_metadata(manifest.rendered.parse_object(), "hub", work);
    object["metadata"]["uid"] = "uid".into();
    object["metadata"]["resourceVersion"] = resource_version.to_string().into();
    object
}

fn build_apply_response(object: &Value) -> SyncResponse {
    SyncResponse::Undecoded(Bytes::from(object.to_string()))
}

fn get_health(status: &ObjectSyncStatus) -> Option<ResourceHealth> {
    Some(status.observed_status.as_ref()?.health)
}

#[tokio::test(start_paused = true)]
async fn apply_reports_one_status_with_health_in_either_event_order() {
    let mut fixture = WorkerFixture::new("v1", "Service");
    fixture.send_list(&[]);
    for (resource_version, name) in [(1, "response-first"), (2, "event-first")] {
        let work = fixture.send_work(fixture.build_work(name, QueuePriority::Normal, &[]));
        assert_eq!(fixture.count_new_requests(), 1);
        let object = build_member_object(&work, resource_version);
        if name == "response-first" {
            fixture.send_response(&work, build_apply_response(&object));
            assert_eq!(fixture.take_statuses(), []);
            fixture.send_change(WatcherEvent::Applied, &object);
        } else {
            fixture.send_change(WatcherEvent::Applied, &object);
            assert_eq!(fixture.take_statuses(), []);
            fixture.send_response(&work, build_apply_response(&object));
        }
        let [status] = fixture.take_statuses().try_into().unwrap();
        assert_eq!(status.state, SyncState::Applied);
        assert_eq!(get_health(&status), Some(ResourceHealth::Healthy));
    }
}

#[tokio::test(start_paused = true)]
async fn apply_is_reported_without_health_if_watch_stalls() {
    let mut fixture = WorkerFixture::new("v1", "Service");
    fixture.send_list(&[]);
    let work = fixture.send_work(fixture.build_work("web", QueuePriority::Normal, &[]));
    assert_eq!(fixture.count_new_requests(), 1);
    fixture.send_response(&work, build_apply_response(&build_member_object(&work, 1)));
    tokio::time::sleep_until(fixture.worker.get_next_deadline().unwrap()).await;
    fixture.worker.handle_expired_deadlines();
    let [status] = fixture.take_statuses().try_into().unwrap();
    assert_eq!(
        (status.state, get_health(&status)),
        (SyncState::Applied, None)
    );
}

#[tokio::test(start_paused = true)]
async fn drift_that_follows_apply_is_not_taken_for_its_result() {
    let mut fixture = WorkerFixture::new("v1", "ConfigMap");
    fixture.send_list(&[]);
    let work = fixture.send_work(fixture.build_work("web", QueuePriority::Normal, &[]));
    assert_eq!(fixture.count_new_requests(), 1);
    let build_object = |resource_version, fields: Value| {
        let mut object = build_member_object(&work, resource_version);
        object["metadata"]["managedFields"] =
            json!([{"manager": "pennant", "operation": "Apply", "fieldsV1": fields}]);
        object
    };
    let applied = build_object(1, json!({"f:data": {}}));
    fixture.send_change(WatcherEvent::Applied, &build_object(2, json!({})));
    fixture.send_response(&work, build_apply_response(&applied));
    let state = fixture.worker.objects.get(&work.template).unwrap();
    let expected_digest = fixture
        .decode_object(&applied)
        .live
        .ownership
        .field_set_digest;
    assert_eq!(
        state.desired_objects[0].history.field_set_digest,
        Some(expected_digest)
    );
}

#[tokio::test(start_paused = true)]
async fn high_priority_work_and_its_prerequisite_do_not_wait_for_list() {
    let mut fixture = WorkerFixture::new("v1", "ConfigMap");
    let prerequisite = fixture.send_work(fixture.build_work("a", QueuePriority::Normal, &[]));
    fixture.send_work(fixture.build_work("b", QueuePriority::Normal, &[]));
    assert_eq!(fixture.count_new_requests(), 0);

    let edit = fixture.send_work(fixture.build_work("c", QueuePriority::High, &[&prerequisite]));
    assert_eq!(fixture.count_new_requests(), 1, "reads the edited object");
    fixture.send_response(&edit, SyncResponse::Decoded(SyncOutcome::Absent));
    assert_eq!(fixture.count_new_requests(), 1, "reads the prerequisite");
    let live = fixture
        .decode_object(&build_member_object(&prerequisite, 1))
        .live;
    fixture.send_response(
        &prerequisite,
        SyncResponse::Decoded(SyncOutcome::Found(live)),
    );
    assert_eq!(fixture.count_new_requests(), 1, "creates the edited object");
    assert!(
        fixture
            .worker
            .objects
            .get(&edit.template)
            .unwrap()
            .is_in_flight
    );
}

#[tokio::test(start_paused = true)]
async fn undecodable_object_fails_alone_and_is_not_absent() {
    let mut fixture = WorkerFixture::new("v1", "ConfigMap");
    let mut deletion = fixture.build_work("undecodable", QueuePriority::Normal, &[]);
    let mut undecodable = build_member_object(&deletion, 1);
    undecodable["metadata"]["managedFields"] = 7.into();
    deletion.items[0].desired_state = DesiredState::Delete;
    fixture.send_work(deletion);
    let other = fixture.send_work(fixture.build_work("other", QueuePriority::Normal, &[]));
    fixture.send_list(&[undecodable, build_member_object(&other, 2)]);
    let mut states: Vec<_> = (fixture.take_statuses().iter())
        .map(|status| {
            (
                status.state == SyncState::Failed,
                status.state,
                status.is_absent,
            )
        })
        .collect();
    states.sort_by_key(|(is_failed, ..)| *is_failed);
    assert_eq!(
        states,
        [
            (false, SyncState::Applied, false),
            (true, SyncState::Failed, false)
        ]
    );
}

#[tokio::test]
async fn health_hook_result_follows_cached_object_and_applies_only_to_its_revision() {
    let mut fixture = WorkerFixture::new("example.com/v1", "Widget");
    fixture.install_hook(
        "healthInterpretation",
        "function InterpretHealth(o) return o.ok end",
    );
    let work = fixture.send_work(fixture.build_work("web", QueuePriority::Normal, &[]));
    let mut outdated = build_member_object(&work, 1);
    outdated["metadata"]["annotations"][crate::api::labels::HASH] = "outdated".into();
    outdated["ok"] = true.into();
    let mut current = build_member_object(&work, 2);
    current["ok"] = false.into();
    fixture.send_list(&[outdated]);
    fixture.send_change(WatcherEvent::Applied, &current);
    let [status] = fixture.take_statuses().try_into().unwrap();
    assert_eq!(
        (status.state, get_health(&status)),
        (SyncState::Applied, None)
    );
    for expected_healths in [vec![], vec![Some(ResourceHealth::Unhealthy)]] {
        let objects = fixture
            .worker
            .status_hooks
            .wait_for_statuses()
            .await
            .unwrap();
        fixture.worker.handle_observed_statuses(objects);
        let healths: Vec<_> = fixture.take_statuses().iter().map(get_health).collect();
        assert_eq!(healths, expected_healths);
    }
    assert!(
        fixture
            .worker
            .status_hooks
            .wait_for_statuses()
            .await
            .is_none()
    );
}

#[tokio::test]
async fn job_that_finishes_and_expires_in_one_batch_does_not_run_again() {
    for script in [None, Some("function InterpretHealth(o) return true end")] {
        let mut fixture = WorkerFixture::new("batch/v1", "Job");
        if let Some(script) = script {
            fixture.install_hook("healthInterpretation", script);
        }
        let work = fixture.send_work(fixture.build_work("migrate", QueuePriority::Normal, &[]));
        fixture.send_list(&[build_member_object(&work, 1)]);
        fixture.take_statuses();
        let mut job = build_member_object(&work, 2);
        job["status"] = json!({"conditions": [{"type": "Complete", "status": "True"}]});
        fixture.send_change(WatcherEvent::Applied, &job);
        fixture.send_change(WatcherEvent::Deleted, &job);
        assert_eq!(fixture.take_statuses()[0].state, SyncState::Finished);
    }
}

#[tokio::test(start_paused = true)]
async fn requests_with_retain_hook_use_at_most_half_of_concurrency() {
    let mut fixture = WorkerFixture::new("example.com/v1", "Widget");
    fixture.install_hook(
        "retention",
        "function Retain(desired, live) return desired end",
    );
    fixture.send_list(&[]);
    for name in ["a", "b", "c", "d"] {
        fixture.send_work(fixture.build_work(name, QueuePriority::Normal, &[]));
    }
    assert_eq!(fixture.count_new_requests(), 2);
}

#[tokio::test(start_paused = true)]
async fn job_that_expires_before_response_to_its_creation_does_not_run_again() {
    let mut fixture = WorkerFixture::new("batch/v1", "Job");
    fixture.send_list(&[]);
    let work = fixture.send_work(fixture.build_work("migrate", QueuePriority::Normal, &[]));
    assert_eq!(fixture.count_new_requests(), 1);
    let mut job = build_member_object(&work, 2);
    job["status"] = json!({"conditions": [{"type": "Complete", "status": "True"}]});
    fixture.send_change(WatcherEvent::Applied, &job);
    assert_eq!(fixture.take_statuses(), []);
    fixture.send_change(WatcherEvent::Deleted, &job);
    fixture.send_response(&work, build_apply_response(&build_member_object(&work, 1)));
    assert_eq!(fixture.take_statuses()[0].state, SyncState::Finished);
}

#[tokio::test]
async fn bulk_requests_wait_for_burst_permit_in_large_fleet() {
    let mut fixture = WorkerFixture::new("v1", "ConfigMap");
    (fixture.worker.context.member_count).store(10_000, Ordering::Relaxed);
    fixture.send_list(&[]);
    for index in 0..10 {
        let name = format!("bulk-{index}");
        fixture.send_work(fixture.build_work(&name, QueuePriority::Normal, &[]));
    }
    assert_eq!(fixture.count_new_requests(), 0);
    fixture.send_work(fixture.build_work("edit", QueuePriority::High, &[]));
    assert_eq!(fixture.count_new_requests(), 1);
    fixture.worker.burst.wait_for_permit().await;
    // The window is 4, and the edit is still in flight.
    fixture.worker.reconcile_objects();
    assert_eq!(fixture.worker.in_flight_requests.len(), 3);
    assert!(fixture.worker.get_next_deadline().is_some());
}
