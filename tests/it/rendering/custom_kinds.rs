//! The scale and status subresources of a custom kind.

use super::*;
use crate::harness::{assert_stays_true, get_eu_member, get_us_member};

const SCHEMA: &str =
    "schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}";
const SUBRESOURCES: &str = "subresources: {status: {}, scale: {specReplicasPath: .spec.pool.size, statusReplicasPath: .status.pool.size}}";

#[test]
fn plan_reports_undivided_replicas_without_scale_subresource() {
    let widget = build_object(
        "scale.example/v1/Widget",
        "shop",
        "web",
        "spec: {replicas: 6}",
    );
    let mut planner = OfflinePlanner::new(&widget, DIVIDED_PLACEMENT);
    assert_eq!(planner.describe_spec_fields(&["replicas"]), "eu=6 us=6");
    assert_eq!(planner.plan_template().scheduled.reason, "NotDivided");
    for arguments in [&["lint"][..], &["explain", "widget/web", "-n", "shop"]] {
        let output = planner.run_command(arguments);
        assert!(output.contains("spec.replicas is not divided"), "{output}");
    }

    let scale = "subresources: {scale: {specReplicasPath: .spec.replicas, statusReplicasPath: .status.replicas}}";
    planner.insert_object(build_crd("scale.example", &format!("{SCHEMA}, {scale}")));
    assert_eq!(planner.describe_spec_fields(&["replicas"]), "eu=3 us=3");
    assert_eq!(planner.plan_template().scheduled.reason, "Success");
    planner.insert_object(build_object(
        "scale.example/v1/Widget",
        "shop",
        "web",
        "spec: {}",
    ));
    assert_eq!(planner.describe_spec_fields(&["replicas"]), "eu=3 us=3");
}

#[test]
fn custom_resource_uses_scale_and_status_subresources() {
    let kind = "Widget.pool.example";
    let mut crd = build_crd("pool.example", &format!("{SCHEMA}, {SUBRESOURCES}"));
    for server in [get_eu_member(), get_us_member(), &**HUB] {
        server.apply_objects(&crd);
    }
    for name in ["eu", "us"] {
        HUB.wait_for_object("Cluster", "", name, |cluster| {
            cluster["status"].to_string().contains("pool.example")
        });
    }
    let namespace = HUB.create_namespace("pool");
    let widget = build_object(
        "pool.example/v1/Widget",
        &namespace,
        "web",
        "spec: {pool: {size: 6}}",
    );
    let placement = format!("clusterAffinity: {{clusterNames: [eu, us]}}, {DIVIDED_PLACEMENT}");
    HUB.apply_objects(vec![
        build_propagation_policy(&widget, &placement),
        widget.clone(),
    ]);
    for member in [get_eu_member(), get_us_member()] {
        member.wait_for_object(kind, &namespace, "web", |member_object| {
            member_object["spec"]["pool"]["size"] == 3
        });
    }
    let wait_until = |condition: &str| {
        HUB.run_pennant(&[
            "wait",
            "--for",
            condition,
            "--timeout",
            "90s",
            "-n",
            &namespace,
        ])
        .expect_success()
    };
    wait_until("applied");

    get_eu_member().patch_status(kind, &namespace, "web", json!({"pool": {"size": 3}}));
    let [name, _] = binding::compute_binding_names(&widget.to_key());
    HUB.wait_for_object("ResourceBinding", &namespace, &name, |binding| {
        let status = binding::ResourceBinding::from_object(binding)
            .unwrap()
            .status;
        let has_health = |cluster, health| {
            status
                .get_by_cluster(cluster)
                .is_some_and(|group| json!(group.health) == health)
        };
        has_health("eu", "Healthy")
            && has_health("us", "Unknown")
            && status
                .get_by_cluster("us")
                .is_some_and(|group| group.message.contains("pennant.dev/status-optional"))
    });

    crd["metadata"]["annotations"] = json!({"pennant.dev/status-optional": "true"});
    HUB.apply_objects(crd);
    wait_until("healthy");

    get_us_member().patch_status(kind, &namespace, "web", json!({"pool": {"size": 2}}));
    HUB.wait_for_object(kind, &namespace, "web", |template| {
        template["status"]["pool"]["size"] == 5
    });
}

#[test]
fn division_is_deferred_for_accepted_manifests_until_next_change() {
    let build_widget = |size: u32| {
        build_object(
            "scale.example/v1/Widget",
            "shop",
            "web",
            &format!("spec: {{pool: {{size: {size}}}}}"),
        )
    };
    let start_planner = || {
        let mut planner = OfflinePlanner::new(&build_widget(1), DIVIDED_PLACEMENT);
        let revision = planner.plan_template().compute_revision();
        planner.insert_object(build_crd(
            "scale.example",
            &format!("{SCHEMA}, {SUBRESOURCES}"),
        ));
        planner.get_binding()["status"] = json!({"revision": revision, "clusters": [{"names": ["eu", "us"], "state": "Applied"}]});
        planner
    };
    let explanation = start_planner().run_command(&["explain", "widget/web", "-n", "shop"]);
    assert!(explanation.contains("not divided yet"), "{explanation}");
    let plan = start_planner().plan_template();
    assert_eq!(plan.scheduled.reason, "NotDivided");
    assert_eq!(plan.binding.unwrap().clusters.len(), 2);

    assert_eq!(
        start_planner()
            .insert_object(build_widget(4))
            .describe_spec_fields(&["pool"]),
        r#"eu={"size":2} us={"size":2}"#
    );
    let mut planner = start_planner();
    planner.get_binding()["spec"]["rescheduleTriggeredAt"] = "2026-01-01T00:00:00Z".into();
    assert_eq!(planner.plan_template().binding.unwrap().clusters.len(), 1);
}

#[test]
fn crd_default_or_scale_change_starts_no_revision_during_rollout() {
    let kind = "Widget.gated.example";
    let build_version = |mode: &str, subresources: &str| {
        let spec = format!(
            "{{type: object, properties: {{replicas: {{type: integer}}, mode: {{{mode}}}}}}}"
        );
        let schema =
            format!("schema: {{openAPIV3Schema: {{type: object, properties: {{spec: {spec}}}}}}}");
        build_crd(
            "gated.example",
            &format!("{schema}, subresources: {{{subresources}}}"),
        )
    };
    for server in [get_eu_member(), get_us_member(), &**HUB] {
        server.apply_objects(build_version("type: string", ""));
    }
    for name in ["eu", "us"] {
        HUB.wait_for_object("Cluster", "", name, |cluster| {
            cluster["status"].to_string().contains("gated.example")
        });
    }
    let namespace = HUB.create_namespace("gated");
    let widget = build_object(
        "gated.example/v1/Widget",
        &namespace,
        "web",
        "spec: {replicas: 6, mode: fast}",
    );
    let policy = "spec: {resourceSelectors: [{apiVersion: gated.example/v1, kind: Widget}], \
                  waves: [{name: canary, clusters: {clusterNames: [eu]}}, {name: fleet, approval: true}]}";
    HUB.apply_objects(build_object(
        "pennant.dev/v1alpha1/RolloutPolicy",
        &namespace,
        "waves",
        policy,
    ));
    HUB.wait_for_object("RolloutPolicy", &namespace, "waves", |policy| {
        policy["status"]["observedGeneration"] == 1
    });
    HUB.apply_objects(build_propagation_policy(
        &widget,
        &format!("clusterAffinity: {{clusterNames: [eu, us]}}, {DIVIDED_PLACEMENT}"),
    ));
    HUB.run_kubectl(&["create", "-f", &write_manifests([&widget])])
        .expect_success();
    let [name, _] = binding::compute_binding_names(&widget.to_key());
    HUB.wait_for_object("Rollout", &namespace, &name, |rollout| {
        rollout["status"].to_string().contains("AwaitingApproval")
    });
    let member_object = get_eu_member().wait_for_object(kind, &namespace, "web", |_| true);

    let scale = "scale: {specReplicasPath: .spec.replicas, statusReplicasPath: .status.replicas}";
    HUB.apply_objects(build_version("type: string, default: fast", scale));
    HUB.wait_for_object("ResourceBinding", &namespace, &name, |binding| {
        binding["status"].to_string().contains("not divided yet")
    });
    assert_stays_true("the revision and the canary's object are unchanged", || {
        HUB.get_object("Rollout", &namespace, &name)
            .is_some_and(|rollout| rollout["status"]["revision"] == 1)
            && get_eu_member().get_object(kind, &namespace, "web").as_ref() == Some(&member_object)
    });
}
