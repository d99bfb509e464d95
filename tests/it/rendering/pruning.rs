//! A value that a template or an override sets is either propagated or reported by lint.

use pennant::api::propagation::ConflictResolution;
use pennant::propagation::plan::{RenderOutcome, RenderedManifest};

use super::*;

const TOKEN_SECRET_TYPE: &str = "type: kubernetes.io/service-account-token";
const SELECTED_NODE: &str = "metadata: {annotations: {volume.kubernetes.io/selected-node: a}}";

#[test]
fn sanitize_retains_or_reports_override_values() {
    let revision = "metadata: {annotations: {deployment.kubernetes.io/revision: '3'}}";
    for (kind, fields, patch, pointer, is_propagated) in [
        (
            "v1/ServiceAccount",
            "",
            "secrets: [{name: web-token-abcde}]",
            "/secrets/0",
            true,
        ),
        (
            "v1/Secret",
            TOKEN_SECRET_TYPE,
            "data: {token: eA==}",
            "/data/token",
            true,
        ),
        (
            "v1/PersistentVolumeClaim",
            "",
            SELECTED_NODE,
            "/metadata/annotations/volume.kubernetes.io~1selected-node",
            true,
        ),
        (
            "v1/PersistentVolume",
            "spec: {claimRef: {name: a}}",
            "spec: {claimRef: {uid: u}}",
            "/spec/claimRef/uid",
            true,
        ),
        (
            "batch/v1/Job",
            "spec: {template: {spec: {containers: [{name: job, image: job}]}}}",
            "spec: {ttlSecondsAfterFinished: 5}",
            "/spec/ttlSecondsAfterFinished",
            false,
        ),
        (
            "apps/v1/Deployment",
            "metadata: {annotations: {a: b}}",
            revision,
            "/metadata/annotations/deployment.kubernetes.io~1revision",
            false,
        ),
    ] {
        let template = build_object(
            kind,
            if kind == "v1/PersistentVolume" {
                ""
            } else {
                "shop"
            },
            "web",
            fields,
        );
        let mut planner = OfflinePlanner::new(&template, "");
        planner.insert_object(build_override_policy(
            &template,
            &format!("overriders: {{merge: {{{patch}}}}}"),
        ));
        assert_eq!(
            planner.render_manifest().pointer(pointer).is_some(),
            is_propagated,
            "{kind}"
        );
        let findings = planner.run_command(&["lint"]);
        assert_eq!(
            findings.contains(&format!("{pointer} is not propagated")),
            !is_propagated,
            "{kind}: {findings}"
        );
    }
}

#[test]
fn sanitize_retains_or_reports_template_values() {
    let secret = build_object(
        "v1/Secret",
        "shop",
        "web",
        &format!("{TOKEN_SECRET_TYPE}, stringData: {{token: x, extra: x}}"),
    );
    let mut planner = OfflinePlanner::new(&secret, "");
    assert_eq!(planner.render_manifest()["data"], json!({"extra": "eA=="}));
    assert!(
        planner
            .run_command(&["lint"])
            .contains("data.token is not propagated")
    );

    let namespace = HUB.create_namespace("pruning");
    let build_account = |secret: &str| {
        build_object(
            "v1/ServiceAccount",
            &namespace,
            "web",
            &format!("secrets: [{{name: {secret}}}]"),
        )
    };
    HUB.apply_objects(build_account("web-token-mine"));
    let account = HUB.apply_objects_as("kube-controller-manager", build_account("web-token-x7k2p"));
    assert_eq!(
        OfflinePlanner::new(&account, "").render_manifest()["secrets"],
        json!([{"name": "web-token-mine"}])
    );

    let pvc = "spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}";
    for (manager, is_reported) in [("kube-scheduler", false), ("user", true)] {
        let pvc = build_object(
            "v1/PersistentVolumeClaim",
            &namespace,
            manager,
            &format!("{SELECTED_NODE}, {pvc}"),
        );
        let findings =
            OfflinePlanner::new(&HUB.apply_objects_as(manager, pvc), "").run_command(&["lint"]);
        assert_eq!(
            findings.contains("selected-node is not propagated"),
            is_reported,
            "{findings}"
        );
    }
}

#[test]
fn render_retains_accepted_service_without_overridden_cluster_ip() {
    let service = build_object("v1/Service", "shop", "web", "spec: {ports: [{port: 80}]}");
    let mut planner = OfflinePlanner::new(&service, "");
    planner.insert_object(build_override_policy(
        &service,
        "overriders: {merge: {spec: {clusterIP: 10.96.0.7}}}",
    ));
    let mut plan = planner.plan_template();
    for group in &mut plan.groups {
        let mut manifest = group.manifests()[0].parse_object();
        assert_eq!(
            manifest["spec"]
                .as_object_mut()
                .unwrap()
                .remove("clusterIP")
                .unwrap(),
            "10.96.0.7"
        );
        group.outcome = RenderOutcome::Manifests(vec![
            RenderedManifest::new(&manifest, ConflictResolution::Abort).into(),
        ]);
    }
    let status = json!({"revision": plan.compute_revision(), "clusters": [{"names": ["eu", "us"], "state": "Applied"}]});
    planner.get_binding()["status"] = status.clone();
    assert_eq!(
        planner.describe_spec_fields(&["clusterIP"]),
        "eu=null us=null"
    );

    planner.get_binding()["status"] = status;
    planner.insert_object(build_object(
        "v1/Service",
        "shop",
        "web",
        "spec: {ports: [{port: 81}]}",
    ));
    assert_eq!(planner.render_manifest()["spec"]["clusterIP"], "10.96.0.7");
}

#[test]
fn external_name_service_renders_equally_from_list_and_watch() {
    let service = build_object(
        "v1/Service",
        &HUB.create_namespace("external"),
        "web",
        "spec: {ports: [{port: 80}]}",
    );
    HUB.apply_objects(&service);
    let mut external = service.clone();
    external["spec"] = json!({"type": "ExternalName", "externalName": "web.example"});
    HUB.apply_objects(&external);
    let listed = HUB
        .get_object("Service", service.namespace(), "web")
        .unwrap();
    let mut watched = listed.clone();
    watched["spec"]["internalTrafficPolicy"] = "Cluster".into();
    assert_eq!(
        OfflinePlanner::new(&watched, "").render_manifest(),
        OfflinePlanner::new(&listed, "").render_manifest()
    );
}
