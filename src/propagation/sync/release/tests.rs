//! Tests of the order of a release, on a simulated member. Each step is decided by a new
//! [`Release`], as after a restart of the hub.

use std::collections::BTreeMap;
use std::time::Instant;

use ring::hmac;
use serde_json::{Value, json};

use super::*;
use crate::api::object::ObjectExt;
use crate::api::propagation::ConflictResolution;
use crate::propagation::plan::RenderedManifest;
use crate::propagation::sync::{BindingVersion, HashedManifest, WriteGuard};

fn build_object(api_version: &str, kind: &str, name: &str) -> Value {
    let metadata = json!({"name": name, "namespace": "shop"});
    json!({"apiVersion": api_version, "kind": kind, "metadata": metadata})
}

fn build_settings(version: u32) -> Value {
    let mut object = build_object("v1", "ConfigMap", "settings");
    object["data"] = json!({"version": version.to_string()});
    object
}

fn build_hook(kind: &str, name: &str, events: &str, weight: i32, policy: &str) -> Value {
    let mut hook = build_object(if kind == "Job" { "batch/v1" } else { "v1" }, kind, name);
    hook["metadata"]["annotations"] = json!({
        "helm.sh/hook": events,
        "helm.sh/hook-weight": weight.to_string(),
        "helm.sh/hook-delete-policy": policy,
    });
    hook
}

fn build_work(objects: &[Value], record: &ReleaseRecord, source: ManifestSource) -> Work {
    let template = api::APPLICATION.build_key("shop", "web");
    let hash_key = hmac::Key::new(hmac::HMAC_SHA256, b"key");
    let build_item = |object: &Value| {
        let manifest = Arc::new(RenderedManifest::new(object, ConflictResolution::Abort));
        WorkItem {
            key: object.to_key(),
            api_version: object.api_version().to_owned(),
            desired_state: DesiredState::Apply {
                manifest: Arc::new(HashedManifest::new(manifest, &hash_key)),
                prerequisites: Vec::new(),
                creation_blocker: None,
            },
        }
    };
    let record = record.to_object(&template, "shop");
    Work {
        items: objects.iter().chain([&record]).map(build_item).collect(),
        template,
        serial: 1,
        created_at: Instant::now(),
        binding_version: BindingVersion::default(),
        replaced_at_generation: 0,
        write_guard: WriteGuard {
            source,
            ..WriteGuard::default()
        },
        is_high_priority: false,
    }
}

fn build_latest_work(objects: &[Value]) -> Arc<Work> {
    build_work(
        objects,
        &ReleaseRecord::default(),
        ManifestSource::EditedTemplate,
    )
    .into()
}

fn build_pinned_work(objects: &[Value]) -> Arc<Work> {
    build_work(
        objects,
        &ReleaseRecord::default(),
        ManifestSource::PinnedRevision,
    )
    .into()
}

/// Runs each Job and Pod at once. The one named `failing_hook` fails.
#[derive(Default)]
struct SimulatedMember {
    objects: BTreeMap<ObjectKey, LiveObject>,
    failing_hook: &'static str,
    /// Replaces the status of each Job that is created.
    job_status: Option<Value>,
    unhealthy_dependency: Option<ObjectKey>,
    is_list_pending: bool,
    blocker: Option<(SyncState, String)>,
}

impl SimulatedMember {
    fn apply_manifest(&mut self, manifest: &HashedManifest, work: &Work) {
        let mut object =
            manifest.add_ownership_metadata(manifest.rendered.parse_object(), "hub", work);
        let has_failed = object.name() == self.failing_hook;
        let build_conditions = |name| json!({"conditions": [{"type": name, "status": "True"}]});
        object["status"] = match object.kind() {
            "Job" if let Some(status) = &self.job_status => status.clone(),
            "Job" => build_conditions(if has_failed { "Failed" } else { "Complete" }),
            "Pod" => json!({"phase": if has_failed { "Failed" } else { "Succeeded" }}),
            _ => build_conditions("Established"),
        };
        let interpreters = InterpreterRegistry::default();
        let json = object.to_string();
        let live = LiveObject::from_json(
            &json,
            object.api_version(),
            object.kind(),
            Some(&interpreters),
        );
        self.objects.insert(object.to_key(), live.unwrap());
    }

    /// Executes steps until one writes nothing. Returns the writes other than those of the record,
    /// as `+NAME` and `-NAME`. The writes of one step are joined with commas.
    fn run_release(&mut self, work: &Arc<Work>) -> String {
        let mut steps = Vec::new();
        for _ in 0..100 {
            let get_cached = |item: &WorkItem| CachedObject {
                live: self
                    .objects
                    .get(&item.key)
                    .filter(|_| !self.is_list_pending),
                is_listed: !self.is_list_pending,
                status: None,
            };
            let objects: Vec<_> = work.items.iter().map(get_cached).collect();
            let release = Release::new(work.clone(), "eu");
            let step = release.decide_step(&objects, self.unhealthy_dependency.as_ref());
            let is_blocked = step
                .items
                .iter()
                .any(|(_, report)| *report == ItemReport::Blocked);
            self.blocker = is_blocked.then(|| step.blocker.clone());
            let mut writes = Vec::new();
            for item in step.build_work(&release.work).items {
                let live_hash = self
                    .objects
                    .get(&item.key)
                    .map(|live| &*live.ownership.manifest_hash);
                match &item.desired_state {
                    DesiredState::Apply { manifest, .. } if live_hash != Some(&manifest.hash) => {
                        self.apply_manifest(manifest, work);
                        writes.push(format!("+{}", item.key.name()));
                    }
                    DesiredState::Delete if self.objects.remove(&item.key).is_some() => {
                        writes.push(format!("-{}", item.key.name()));
                    }
                    _ => {}
                }
            }
            if writes.is_empty() {
                return steps.join(" ");
            }
            writes.retain(|write| write != "+pennant-release-web");
            steps.extend((!writes.is_empty()).then(|| writes.join(",")));
        }
        panic!("the release does not converge: {steps:?}");
    }
}

#[test]
fn release_orders_crds_hooks_and_objects_and_repeats_nothing() {
    let mut crd = build_object(api::CRD.api_version, api::CRD.kind, "crd");
    crd["metadata"]["namespace"] = "".into();
    let mut objects = [
        build_settings(1),
        build_hook("Pod", "verify", "post-install,post-upgrade", 0, ""),
        build_hook(
            "Job",
            "migrate",
            "pre-install, pre-upgrade",
            10,
            "hook-succeeded",
        ),
        build_hook("Job", "backup", "pre-upgrade", 9, ""),
        build_hook(
            "ServiceAccount",
            "account",
            "pre-install,pre-upgrade",
            -1,
            "hook-succeeded",
        ),
        crd,
    ];
    let mut member = SimulatedMember::default();
    let work = build_latest_work(&objects);
    assert_eq!(
        member.run_release(&work),
        "+crd +account +migrate +settings,-migrate,-account +verify"
    );
    assert_eq!(
        (member.run_release(&work), &member.blocker),
        (String::new(), &None)
    );
    objects[0] = build_settings(2);
    assert_eq!(
        member.run_release(&build_latest_work(&objects)),
        "+account +backup +migrate +settings,-migrate,-account -verify +verify"
    );
}

#[test]
fn failed_hook_blocks_objects_and_removals_until_next_revision() {
    for (policy, expected_writes) in [("", "+migrate"), ("hook-failed", "+migrate -migrate")] {
        let hook = build_hook("Job", "migrate", "pre-upgrade", 0, policy);
        let removed = build_object("v1", "Service", "old");
        let rollback_hook = build_hook("Job", "revert", "pre-rollback", 0, "");
        let stable_objects = [build_settings(1), hook.clone(), removed, rollback_hook];
        let mut member = SimulatedMember {
            failing_hook: "migrate",
            ..SimulatedMember::default()
        };
        assert_eq!(
            member.run_release(&build_latest_work(&stable_objects)),
            "+settings,+old"
        );
        let mut work = build_work(
            &[build_settings(2), hook],
            &ReleaseRecord::default(),
            ManifestSource::EditedTemplate,
        );
        work.items.push(WorkItem {
            key: stable_objects[2].to_key(),
            api_version: "v1".into(),
            desired_state: DesiredState::Delete,
        });
        assert_eq!(member.run_release(&work.into()), expected_writes);
        let message = "the pre-upgrade hook Job shop/migrate failed".to_owned();
        assert_eq!(member.blocker, Some((SyncState::Failed, message)));
        // The member never left the stable revision, so returning to it runs no hook.
        assert_eq!(member.run_release(&build_pinned_work(&stable_objects)), "");
        assert_eq!(member.blocker, None);
    }
}

#[test]
fn rollback_runs_rollback_hooks_and_ignores_dependencies() {
    let build_objects = |version| {
        [
            build_settings(version),
            build_hook("Job", "migrate", "pre-upgrade", 0, "hook-succeeded"),
            build_hook("Job", "revert", "pre-rollback", 0, ""),
        ]
    };
    let mut member = SimulatedMember::default();
    member.run_release(&build_latest_work(&build_objects(1)));
    // A member that lags behind the latest revision is pinned too, and upgrades.
    let writes = member.run_release(&build_pinned_work(&build_objects(2)));
    assert_eq!(writes, "+migrate +settings,-migrate");
    member.unhealthy_dependency = Some(api::APPLICATION.build_key("shop", "database"));
    assert_eq!(
        member.run_release(&build_latest_work(&build_objects(3))),
        ""
    );
    let message = "waiting for Application shop/database to be healthy".to_owned();
    assert_eq!(member.blocker, Some((SyncState::Pending, message)));
    assert_eq!(
        member.run_release(&build_pinned_work(&build_objects(1))),
        "+revert +settings"
    );
}

#[test]
fn release_writes_nothing_before_objects_are_listed() {
    let work = build_latest_work(&[
        build_settings(1),
        build_hook("Job", "schema", "pre-install", 0, ""),
    ]);
    let mut member = SimulatedMember {
        is_list_pending: true,
        ..SimulatedMember::default()
    };
    member.run_release(&work);
    assert!(member.objects.is_empty());
}

#[test]
fn adopted_member_runs_no_hook_for_first_revision() {
    let hook = build_hook("Job", "migrate", "pre-install,pre-upgrade", 0, "");
    let record = ReleaseRecord {
        adopted_clusters: "us,eu".into(),
        ..ReleaseRecord::default()
    };
    let mut member = SimulatedMember::default();
    for (version, expected_writes) in [(1, "+settings"), (2, "+migrate +settings")] {
        let objects = [build_settings(version), hook.clone()];
        let work = build_work(&objects, &record, ManifestSource::EditedTemplate);
        assert_eq!(member.run_release(&work.into()), expected_writes);
    }
}

#[test]
fn expired_job_is_not_created_again_in_same_revision() {
    let job = build_object("batch/v1", "Job", "import");
    let work = build_latest_work(std::slice::from_ref(&job));
    let mut member = SimulatedMember::default();
    assert_eq!(member.run_release(&work), "+import");
    member.objects.remove(&job.to_key());
    assert_eq!(
        (member.run_release(&work), member.blocker),
        (String::new(), None)
    );
}

#[test]
fn suspended_release_deletes_nothing() {
    let objects = [build_settings(1), build_object("v1", "Service", "old")];
    for (first_state, expected_writes) in [
        (DesiredState::Suspend, ""),
        (DesiredState::Delete, "-settings,-old"),
    ] {
        let mut member = SimulatedMember::default();
        member.run_release(&build_latest_work(&objects));
        let mut work = build_work(
            &objects,
            &ReleaseRecord::default(),
            ManifestSource::EditedTemplate,
        );
        work.items.truncate(2);
        work.items[0].desired_state = first_state;
        work.items[1].desired_state = DesiredState::Delete;
        assert_eq!(member.run_release(&work.into()), expected_writes);
    }
}

/// The work that deletes the release of `objects`, with its deletion hooks.
fn build_deletion_work(objects: &[Value]) -> Arc<Work> {
    let work = build_latest_work(objects);
    let build_item = |item: &WorkItem| {
        let manifest = item.get_manifest().unwrap();
        let is_needed =
            manifest.rendered.hook.is_some() || item.key.name() == "pennant-release-web";
        let desired_state = if is_needed {
            DesiredState::DeleteAfterHooks(manifest.clone())
        } else {
            DesiredState::Delete
        };
        WorkItem {
            desired_state,
            ..item.clone()
        }
    };
    Arc::new(work.replace_items(work.items.iter().map(build_item).collect()))
}

fn build_objects_with_deletion_hooks() -> [Value; 3] {
    [
        build_settings(1),
        build_hook("Job", "drain", "pre-delete", 0, ""),
        build_hook("Job", "cleanup", "post-delete", 0, ""),
    ]
}

#[test]
fn deletion_runs_hooks_around_objects_and_leaves_nothing() {
    let objects = build_objects_with_deletion_hooks();
    let mut member = SimulatedMember::default();
    assert_eq!(member.run_release(&build_deletion_work(&objects)), "");
    assert_eq!(
        member.run_release(&build_latest_work(&objects)),
        "+settings"
    );
    assert_eq!(
        member.run_release(&build_deletion_work(&objects)),
        "+drain -settings +cleanup -drain,-cleanup,-pennant-release-web"
    );
    assert!(member.objects.is_empty() && member.blocker.is_none());
}

#[test]
fn failed_pre_delete_hook_blocks_deletion_until_record_is_deleted() {
    let objects = build_objects_with_deletion_hooks();
    let mut member = SimulatedMember {
        failing_hook: "drain",
        ..SimulatedMember::default()
    };
    member.run_release(&build_latest_work(&objects));
    assert_eq!(member.run_release(&build_deletion_work(&objects)), "+drain");
    let message = "the pre-delete hook Job shop/drain failed".to_owned();
    assert_eq!(member.blocker, Some((SyncState::Failed, message)));
    // The application can be created again, and its next deletion repeats the hook.
    assert_eq!(member.run_release(&build_latest_work(&objects)), "");
    assert_eq!(
        member.run_release(&build_deletion_work(&objects)),
        "-drain +drain"
    );
    (member.objects).remove(&api::CONFIG_MAP.build_key("shop", "pennant-release-web"));
    assert_eq!(
        member.run_release(&build_deletion_work(&objects)),
        "-settings,-drain"
    );
}

#[test]
fn retried_revision_runs_its_failed_hook_again() {
    let build_objects = |version| {
        [
            build_settings(version),
            build_hook("Job", "migrate", "pre-upgrade", 0, ""),
        ]
    };
    let mut member = SimulatedMember {
        failing_hook: "migrate",
        ..SimulatedMember::default()
    };
    member.run_release(&build_latest_work(&build_objects(1)));
    assert_eq!(
        member.run_release(&build_latest_work(&build_objects(2))),
        "+migrate"
    );
    member.run_release(&build_pinned_work(&build_objects(1)));
    member.failing_hook = "";
    assert_eq!(
        member.run_release(&build_latest_work(&build_objects(2))),
        "-migrate +migrate +settings"
    );
}

#[test]
fn next_revision_waits_for_running_hook_and_replaces_one_that_cannot_start() {
    let build_objects = |version, hook_name| {
        [
            build_settings(version),
            build_hook("Job", hook_name, "pre-upgrade,pre-rollback", 0, ""),
        ]
    };
    for (ready_count, next_hook, expected_writes) in [
        (1, "migrate", ""),
        (1, "migrate-3", ""),
        (0, "migrate", "-migrate +migrate +settings"),
    ] {
        let mut member = SimulatedMember::default();
        member.run_release(&build_latest_work(&build_objects(1, "migrate")));
        member.job_status = Some(json!({"active": 1, "ready": ready_count}));
        let objects = build_objects(2, "migrate");
        assert_eq!(member.run_release(&build_latest_work(&objects)), "+migrate");
        member.job_status = None;
        let objects = build_objects(3, next_hook);
        let mut work = build_work(&objects, &Default::default(), Default::default());
        let previous_hook = WorkItem {
            key: api::JOB.build_key("shop", "migrate"),
            api_version: "batch/v1".into(),
            desired_state: DesiredState::Delete,
        };
        (work.items).extend((next_hook != "migrate").then(|| previous_hook.clone()));
        assert_eq!(member.run_release(&work.into()), expected_writes);
        if ready_count > 0 {
            let (_, message) = member.blocker.clone().unwrap();
            assert!(
                message.contains("Job shop/migrate of an earlier"),
                "{message}"
            );
            // A rollback to a revision without that hook does not interrupt it either.
            let objects = build_objects(1, "migrate");
            member.objects.insert(
                api::JOB.build_key("shop", "seed"),
                member.objects[&previous_hook.key].clone(),
            );
            let source = ManifestSource::PinnedRevision;
            let mut work = build_work(&objects, &Default::default(), source);
            work.items.push(WorkItem {
                key: api::JOB.build_key("shop", "seed"),
                ..previous_hook
            });
            assert_eq!(member.run_release(&work.into()), "");
        }
    }
}
