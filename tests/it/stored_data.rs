//! Data that release 0.1.0 stored decodes without loss, and renders to the hashes on its members.
//!
//! In `tests/fixtures/0.1.0`, `hub.jsonl` has the objects of a hub that ran that release, and
//! `member*.jsonl` the metadata of its members' objects. They were created by `pennant apply` and
//! `kubectl apply`, and include a database and two incomplete rollouts.
//!
//! `annotations.jsonl` is synthetic. It covers transient states that the captured hub was not in:
//! chosen values were serialized by the type definitions of commit 869f303.
//!
//! Never regenerate a fixture with a later release.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use pennant::api;
use pennant::api::binding::{self, ResourceBinding, SyncState};
use pennant::api::labels;
use pennant::api::object::{ObjectExt, ObjectKey};
use pennant::api::rollout::{RolloutSpec, RolloutStatus};
use pennant::api::secret::{decode_secret_bytes, decode_secret_text};
use pennant::controller::member::token::TokenRequestConfig;
use pennant::database::render::{MemberSecretRecord, ReplicaGroupSpec};
use pennant::database::replication;
use pennant::propagation::plan::{ObservedState, PlanInput, plan_all_objects, plan_template};
use pennant::propagation::rollout;
use pennant::propagation::sync::HashedManifest;
use ring::hmac;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::harness::{TestHub, assert_stays_true, get_eu_member, wait_until};

fn read_fixture(name: &str) -> Vec<Value> {
    let path =
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/0.1.0/{name}.jsonl"));
    fs::read_to_string(path)
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[track_caller]
fn assert_round_trip<T: DeserializeOwned + Serialize>(stored: &Value) {
    let decoded: T = serde_json::from_value(stored.clone()).unwrap();
    assert_eq!(json!(decoded), *stored);
}

#[test]
fn stored_state_round_trips_without_loss() {
    let mut counts = BTreeMap::<&str, usize>::new();
    for object in read_fixture("hub").iter().chain(&read_fixture("member1")) {
        let key = object.to_key();
        let parse_annotation = |name| {
            object
                .get_annotation(name)
                .map(|text| serde_json::from_str::<Value>(text).unwrap())
        };
        let category = if binding::get_binding_resource(key.namespace()).matches_key(&key) {
            let decoded = ResourceBinding::from_object(object).unwrap();
            assert_eq!(json!(decoded.spec), object["spec"]);
            assert_eq!(json!(decoded.status), object["status"]);
            "binding"
        } else if api::ROLLOUT.matches_key(&key) {
            assert_round_trip::<RolloutSpec>(&object["spec"]);
            assert_round_trip::<RolloutStatus>(&object["status"]);
            "rollout"
        } else if object["type"] == labels::SNAPSHOT {
            let [reencoded] =
                &rollout::encode_snapshot(&rollout::decode_snapshot([object]).unwrap())[..]
            else {
                panic!("{key} was encoded as several Secrets")
            };
            assert_eq!(reencoded.name(), object.name());
            assert_eq!(
                decode_secret_text(reencoded, "part"),
                decode_secret_text(object, "part")
            );
            "revision"
        } else if let Some(record) = decode_secret_text(object, "record") {
            assert_round_trip::<MemberSecretRecord>(&serde_json::from_str(&record).unwrap());
            "database record"
        } else if let Some(state) = parse_annotation(replication::labels::STATE) {
            assert_round_trip::<replication::ReplicaGroupState>(&state);
            assert_round_trip::<replication::ReplicaGroupStatus>(
                &parse_annotation(replication::labels::STATUS).unwrap(),
            );
            assert_round_trip::<ReplicaGroupSpec>(&parse_annotation("pennant.dev/group").unwrap());
            "replica group"
        } else {
            continue;
        };
        *counts.entry(category).or_default() += 1;
    }
    let expected = [
        ("binding", 28),
        ("database record", 2),
        ("replica group", 1),
        ("revision", 6),
        ("rollout", 2),
    ];
    assert_eq!(counts, expected.into());
}

#[test]
fn stored_annotations_round_trip_without_loss() {
    let mut counts = BTreeMap::<String, usize>::new();
    for object in read_fixture("annotations") {
        for (key, text) in object["metadata"]["annotations"].as_object().unwrap() {
            let stored = &serde_json::from_str(text.as_str().unwrap()).unwrap();
            match key.as_str() {
                replication::labels::STATE => {
                    assert_round_trip::<replication::ReplicaGroupState>(stored)
                }
                replication::labels::REQUEST => {
                    assert_round_trip::<replication::OperationRequest>(stored)
                }
                "pennant.dev/token-request" => assert_round_trip::<TokenRequestConfig>(stored),
                // The backup source has a private type, and therefore a unit test.
                _ => continue,
            }
            *counts.entry(key.clone()).or_default() += 1;
        }
    }
    let expected = json!({
        "pennant.dev/group-state": 8, "pennant.dev/request": 6, "pennant.dev/token-request": 1,
    });
    assert_eq!(json!(counts), expected);
}

#[test]
fn operator_reports_undecodable_group_state_and_suspends_until_corrected() {
    const DATABASE_KIND: &str = "Cluster.apps.kubeblocks.io";
    const CORRUPT_STATE: &str = r#"{"members":2,"stop":"Unknown"}"#;
    let hub = TestHub::start_with_members();
    let member = get_eu_member();
    let namespace = &hub.create_namespace("state");
    let pvc =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    hub.apply_objects(include_str!("databases/ledger.yaml"));
    hub.apply_objects(json!({
        "apiVersion": "policy.karmada.io/v1alpha1",
        "kind": "PropagationPolicy",
        "metadata": {"name": "databases", "namespace": namespace},
        "spec": {
            "resourceSelectors": [{"apiVersion": "apps.kubeblocks.io/v1alpha1", "kind": "Cluster"}],
            "placement": {"clusterAffinity": {"clusterNames": ["eu"]}},
        },
    }));
    hub.apply_objects(json!({
        "apiVersion": "apps.kubeblocks.io/v1alpha1",
        "kind": "Cluster",
        "metadata": {"name": "books", "namespace": namespace},
        "spec": {
            "clusterDefinitionRef": "ledger",
            "clusterVersionRef": "ledger-1",
            "terminationPolicy": "Delete",
            "componentSpecs": [{
                "name": "main",
                "componentDefRef": "server",
                "replicas": 2,
                "resources": {"limits": {"memory": "1Gi"}},
                "volumeClaimTemplates": [{"name": "data", "spec": pvc}],
            }],
        },
    }));
    let wait_for_stateful_set = |check: &dyn Fn(&Value) -> bool| {
        member.wait_for_object("StatefulSet", namespace, "books-main", check)
    };
    let store_state = |state: &str| {
        let annotations = json!({replication::labels::STATE: state});
        let patch = json!({"metadata": {"annotations": annotations}, "spec": {"replicas": 0}});
        member.patch_object("StatefulSet", namespace, "books-main", patch);
    };
    let original = wait_for_stateful_set(&|object| {
        object.get_annotation(replication::labels::STATE).is_some()
    });

    store_state(CORRUPT_STATE);
    let message = "cannot decode annotation pennant.dev/group-state of StatefulSet";
    hub.wait_for_object(DATABASE_KIND, namespace, "books", |database| {
        database["status"]["phase"] == "Failed" && database["status"].to_string().contains(message)
    });
    wait_until("the member has an Event with the decode error", || {
        let events = member.list_objects("Event", namespace);
        events
            .iter()
            .any(|event| event["message"].to_string().contains(message))
    });
    assert_stays_true("the StatefulSet keeps its state and zero replicas", || {
        let object = member
            .get_object("StatefulSet", namespace, "books-main")
            .unwrap();
        object.get_annotation(replication::labels::STATE) == Some(CORRUPT_STATE)
            && object["spec"]["replicas"] == 0
    });

    store_state(original.get_annotation(replication::labels::STATE).unwrap());
    wait_for_stateful_set(&|object| object["spec"]["replicas"] == 2);
}

#[test]
fn hub_reports_undecodable_binding_and_suspends_until_corrected() {
    let hub = TestHub::start_with_members();
    let member = get_eu_member();
    let namespace = &hub.create_namespace("binding");
    let apply_config_map = |version: &str| {
        hub.apply_objects(json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": "settings", "namespace": namespace},
            "data": {"version": version},
        }))
    };
    let set_last_drift = |drift: Value| {
        let status = json!({"lastDrift": drift});
        hub.patch_status("ResourceBinding", namespace, "settings-configmap", status)
    };
    let has_version = |object: &Value, version: &str| object["data"]["version"] == version;
    hub.apply_objects(json!({
        "apiVersion": "policy.karmada.io/v1alpha1",
        "kind": "PropagationPolicy",
        "metadata": {"name": "settings", "namespace": namespace},
        "spec": {
            "resourceSelectors": [{"apiVersion": "v1", "kind": "ConfigMap"}],
            "placement": {"clusterAffinity": {"clusterNames": ["eu"]}},
        },
    }));
    apply_config_map("1");
    member.wait_for_object("ConfigMap", namespace, "settings", |object| {
        has_version(object, "1")
    });

    hub.kill_controller();
    // The API server accepts this time, which is past the range of `jiff::Timestamp`.
    set_last_drift(json!({"cluster": "eu", "time": "9999-12-31T23:59:59Z", "message": ""}));
    apply_config_map("2");
    hub.restart_controller();
    wait_until("the template has an Event with the decode error", || {
        hub.list_objects("Event", namespace).iter().any(|event| {
            event["reason"] == "BindingFailed"
                && event["message"]
                    .to_string()
                    .contains("cannot decode spec or status")
        })
    });
    assert_stays_true(
        "the hub keeps one binding and does not write to the member",
        || {
            let object = member
                .get_object("ConfigMap", namespace, "settings")
                .unwrap();
            has_version(&object, "1") && hub.list_objects("ResourceBinding", namespace).len() == 1
        },
    );

    set_last_drift(Value::Null);
    member.wait_for_object("ConfigMap", namespace, "settings", |object| {
        has_version(object, "2")
    });
}

/// A different hash would cause a write to each member, and start a rollout for a gated template.
#[test]
fn stored_templates_render_to_stored_member_hashes() {
    let objects = read_fixture("hub");
    let find_object = |key: ObjectKey| {
        objects
            .iter()
            .find(|object| object.to_key() == key)
            .unwrap()
    };
    let identity =
        find_object(api::SECRET.build_key(labels::SYSTEM_NAMESPACE, labels::IDENTITY_SECRET));
    let hash_key = hmac::Key::new(
        hmac::HMAC_SHA256,
        &decode_secret_bytes(identity, "hashKey").unwrap(),
    );
    let now = identity
        .get_metadata_field("creationTimestamp")
        .parse()
        .unwrap();
    let mut plan_set = plan_all_objects(objects.clone(), now);
    // Without a cluster UID, the plan has placeholders for a database's generated values.
    plan_set.context.hub_cluster_uid = Some(
        find_object(api::NAMESPACE.build_key("", "kube-system"))
            .get_metadata_field("uid")
            .to_owned(),
    );

    for member in ["member1", "member2"] {
        let member_objects = read_fixture(member);
        let stored_hashes: BTreeMap<ObjectKey, &str> = member_objects
            .iter()
            .map(|object| {
                (
                    object.to_key(),
                    object.get_annotation(labels::HASH).unwrap(),
                )
            })
            .collect();
        let mut changed_keys = Vec::new();
        let mut compared_count = 0;
        for planned in &plan_set.templates {
            let Some(prior_binding) = &planned.prior_binding else {
                continue;
            };
            // A rollout pins this member to an earlier revision.
            if prior_binding
                .status
                .get_by_cluster(member)
                .is_some_and(|status| status.state == SyncState::Suspended)
            {
                continue;
            }
            let input = PlanInput {
                template: &planned.template,
                prior_binding: Some(prior_binding),
                dependent_demand: &planned.dependent_demand,
                crd_uid: "",
                get_observed_state: &|_| ObservedState::default(),
                now,
            };
            for rendered in plan_template(&plan_set.context, &input)
                .find_group(member)
                .unwrap()
                .manifests()
            {
                if stored_hashes.get(&rendered.key)
                    != Some(&&*HashedManifest::new(rendered.clone(), &hash_key).hash)
                {
                    changed_keys.push(rendered.key.to_string());
                }
                compared_count += 1;
            }
        }
        assert_eq!(changed_keys, [""; 0], "{member}");
        assert_eq!(compared_count, if member == "member1" { 35 } else { 34 });
    }
}
