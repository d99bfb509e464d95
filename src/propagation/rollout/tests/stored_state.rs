//! Stored Rollouts and snapshots that cannot be decoded.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::model::{RolloutModel, build_deployment};
use crate::api::decode::parse_object_leniently;
use crate::api::object::ObjectExt;
use crate::api::rollout::RolloutPhase;
use crate::api::secret::decode_secret_bytes;
use crate::propagation::rollout::{SnapshotDecodeError, decode_snapshot};

#[test]
fn undecodable_rollout_suspends_templates_and_retains_snapshots_until_fixed() {
    for is_template_deleted in [false, true] {
        let mut model = RolloutModel::with_converged_workload(json!({}));
        let workload = build_deployment("web", "bad", "settings");
        model.apply_object(workload.clone());
        model.advance_time(100);
        let snapshot_count = model.snapshot_secrets.len();
        let valid_object = model.stored_rollouts[&workload.to_key()].to_manifest();
        let mut invalid_object = valid_object.clone();
        invalid_object["status"]["phase"] = "UnknownPhase".into();

        let error = model.store.decode_rollout(&invalid_object).unwrap_err();
        assert!(
            error.to_string().contains("Rollout shop/web-deployment"),
            "{error}"
        );
        // With no Rollout and no policy, the failed revision or the deletion would reach every
        // cluster.
        let policy = model.apply_rollout_policy(json!({}));
        model.delete_object(&policy);
        if is_template_deleted {
            model.delete_object(&workload);
        }
        model.advance_time(100);
        assert_eq!(model.list_images(), ["v1"; 5]);
        assert_eq!(model.snapshot_secrets.len(), snapshot_count);
        assert_eq!(model.rollout_deletion_count, 0);
        assert_eq!(json!(model.get_status()), valid_object["status"]);

        model.apply_rollout_policy(json!({}));
        let rollout = model.store.decode_rollout(&valid_object).unwrap();
        model.store.load_rollout(rollout);
        model.advance_time(15);
        let (canary_image, phase) = if is_template_deleted {
            ("", RolloutPhase::Progressing)
        } else {
            ("v1", RolloutPhase::RolledBack)
        };
        assert_eq!(model.list_images(), [canary_image, "v1", "v1", "v1", "v1"]);
        assert_eq!(model.get_status().phase, phase);
    }
}

#[test]
fn decode_snapshot_rejects_invalid_archive() {
    let model = RolloutModel::with_converged_workload(json!({}));
    let secret = &model.snapshot_secrets.values().next().unwrap()[0];
    let decode_patched = |patch: Value| {
        let mut archive =
            serde_json::from_slice(&decode_secret_bytes(secret, "part").unwrap()).unwrap();
        json_patch::merge(&mut archive, &patch);
        let mut secret = secret.clone();
        secret["data"]["part"] = STANDARD.encode(archive.to_string()).into();
        decode_snapshot([&secret])
    };
    assert!(decode_patched(json!({})).is_ok());
    assert!(matches!(
        decode_patched(json!({"variants": 1})),
        Err(SnapshotDecodeError::InvalidJson(_))
    ));
    for patch in [
        json!({"objects": []}),
        json!({"source": {"whole": null, "patch": [9, []]}}),
    ] {
        assert_eq!(
            decode_patched(patch),
            Err(SnapshotDecodeError::InvalidReference)
        );
    }
}

#[test]
fn undecodable_snapshot_suspends_deletion_of_its_template() {
    let mut model = RolloutModel::with_converged_workload(json!({}));
    let id = model.get_status().history[0].objects.entries()[0]
        .snapshot
        .clone();
    let valid_secrets = model.snapshot_secrets[&id].clone();
    model.snapshot_secrets.get_mut(&id).unwrap()[0]["data"]["part"] = STANDARD.encode("{}").into();
    model.restart_hub_without(&[&build_deployment("web", "", "")]);
    model.advance_time(100);
    assert_eq!(
        (model.list_images(), model.rollout_deletion_count),
        (["v1"; 5], 0)
    );

    model.snapshot_secrets.insert(id, valid_secrets);
    model.restart_hub();
    model.advance_time(15);
    assert_eq!(model.list_images(), ["", "v1", "v1", "v1", "v1"]);
}

#[test]
fn pending_write_delays_only_its_namespace() {
    let mut model = RolloutModel::with_converged_workload(json!({}));
    let build_policy = |api_version: &str, kind: &str, mut spec: Value| {
        spec["resourceSelectors"] = json!([{"apiVersion": "apps/v1", "kind": "Deployment"}]);
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "all"}, "spec": spec})
    };
    model.apply_object(build_policy(
        "pennant.dev/v1alpha1",
        "ClusterRolloutPolicy",
        json!({"waves": [{"name": "all"}]}),
    ));
    model.apply_object(build_policy(
        "policy.karmada.io/v1alpha1",
        "ClusterPropagationPolicy",
        json!({"placement": {}}),
    ));
    model.unresponsive_namespace = Some("shop");
    model.apply_object(build_deployment("web", "v2", "settings"));
    model.advance_time(5);
    let mut other = build_deployment("api", "v1", "settings");
    other["metadata"]["namespace"] = "other".into();
    model.apply_object(other);
    model.advance_time(2);
    assert_eq!(model.list_clusters("Deployment other/api"), "abcde");
    assert_eq!(model.list_images(), ["v1"; 5]);
}

#[test]
fn undecodable_policy_releases_no_revision() {
    for field in ["resourceSelectors", "waves"] {
        let mut model = RolloutModel::with_converged_workload(json!({}));
        model.apply_object(build_deployment("web", "v2", "settings"));
        model.advance_time(5);
        let mut policy = model.apply_rollout_policy(json!({}));
        policy["spec"][field] = (0..200).fold(json!([]), |inner, _| json!([inner]));
        model.apply_object(parse_object_leniently(&policy.to_string()).unwrap());
        model.advance_time(100);
        assert_eq!(
            model.list_images(),
            ["v2", "v1", "v1", "v1", "v1"],
            "{field}"
        );
    }
}
