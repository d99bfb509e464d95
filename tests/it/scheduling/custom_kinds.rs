//! Tests of custom kinds that are interpreted by Lua hooks or by status conventions.

use super::*;
use crate::harness::{IntoManifests, assert_stays_true, get_eu_member, get_us_member};

#[test]
fn hooks_interpret_replicas_retention_health_and_status_of_custom_kind() {
    let fixture = SchedulingFixture::with_shared_hub();
    let example = std::fs::read_to_string(WORKER_POOL_PATH)
        .unwrap()
        .into_objects();
    // The hub discovers the kind on each member at a different time, and the first member must not
    // get all replicas.
    get_eu_member().apply_objects(&example[0]);
    fixture.hub.wait_for_object("Cluster", "", "eu", |cluster| {
        cluster["status"].to_string().contains("WorkerPool")
    });
    fixture.hub.apply_objects(example.clone());
    let config_map = fixture.apply_object("v1/ConfigMap", "tuning", "");
    let pool = fixture.apply_object(
        "example.com/v1/WorkerPool",
        "crew",
        "spec: {workers: 6, settings: tuning}",
    );
    fixture.apply_propagation_policy(
        "p",
        &[&pool],
        "propagateDeps: true, placement: {clusterAffinity: {exclude: [ap]}, replicaScheduling: {}}",
    );
    wait_until("scheduling waits for discovery on cluster us", || {
        fixture
            .run_pennant("status")
            .expect_success()
            .contains("API discovery of the new kind on cluster us")
    });
    fixture.hub.apply_objects(parse_flow_map(
        "apiVersion: policy.karmada.io/v1alpha1, kind: ClusterPropagationPolicy, \
         metadata: {name: worker-pools}, spec: \
         {resourceSelectors: [{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, \
         name: workerpools.example.com}], placement: {clusterAffinity: {clusterNames: [us]}}}",
    ));
    for member in [get_eu_member(), get_us_member()] {
        fixture.wait_for_field(member, &pool, "/spec/workers", 3);
    }
    fixture.wait_for_distribution(&config_map, "eu us");

    get_eu_member().patch_object(
        "WorkerPool",
        &fixture.namespace,
        "crew",
        json!({"spec": {"paused": true}}),
    );
    fixture.apply_object(
        "example.com/v1/WorkerPool",
        "crew",
        "spec: {workers: 8, settings: tuning, paused: false}",
    );
    assert_eq!(
        fixture.wait_for_field(get_eu_member(), &pool, "/spec/workers", 4)["spec"]["paused"],
        true
    );
    fixture.wait_for_field(get_us_member(), &pool, "/spec/workers", 4);
    get_eu_member().patch_status(
        "WorkerPool",
        &fixture.namespace,
        "crew",
        json!({"readyWorkers": 4}),
    );
    get_us_member().patch_status(
        "WorkerPool",
        &fixture.namespace,
        "crew",
        json!({"readyWorkers": 1}),
    );
    fixture.wait_for_field(fixture.hub, &pool, "/status/readyWorkers", 5);
    wait_until("one of two member objects is healthy", || {
        fixture
            .run_pennant("status workerpools")
            .expect_success()
            .contains("2/2       1/2")
    });
    get_us_member().patch_status(
        "WorkerPool",
        &fixture.namespace,
        "crew",
        json!({"readyWorkers": 4}),
    );
    fixture.run_pennant("wait workerpool/crew").expect_success();
    let member_objects =
        [get_eu_member(), get_us_member()].map(|member| fixture.get_member_object(member, &pool));

    // Without the webhook an invalid script is stored. It must not change the member objects.
    let invalid_script =
        "spec: {customizations: {replicaResource: {luaScript: 'function GetReplicas('}}}";
    fixture
        .hub
        .apply_objects(merge_fields(example[1].clone(), invalid_script));
    assert!(
        fixture
            .wait_for_sync_state(&pool, "eu", SyncState::Suspended)
            .contains("replicaResource.luaScript: line 1")
    );
    fixture.hub.wait_for_object(
        "ResourceInterpreterCustomization",
        "",
        "worker-pool",
        |customization| customization["status"]["conditions"][0]["reason"] == "Invalid",
    );
    assert_stays_true("the member objects are unchanged", || {
        [get_eu_member(), get_us_member()].map(|member| fixture.get_member_object(member, &pool))
            == member_objects
    });
}

#[test]
fn custom_kind_without_hooks_derives_health_from_conditions() {
    let fixture = SchedulingFixture::with_shared_hub();
    let schema =
        "schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}";
    let crd = parse_flow_map(&format!(
        "apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, \
         metadata: {{name: kilns.pottery.example}}, \
         spec: {{group: pottery.example, scope: Namespaced, names: {{kind: Kiln, plural: kilns}}, \
         versions: [{{name: v1, served: true, storage: true, subresources: {{status: {{}}}}, {schema}}}]}}"
    ));
    for server in [fixture.hub, get_eu_member(), get_us_member()] as [&TestServer; 3] {
        server.apply_objects(&crd);
    }
    fixture.apply_object("pottery.example/v1/Kiln", "big", "spec: {heat: 1}");
    let custom_object = fixture.apply_object("pottery.example/v1/Kiln", "big", "spec: {heat: 2}");
    fixture.apply_propagation_policy("p", &[&custom_object], EU_US_PLACEMENT);
    fixture.wait_until_applied(&custom_object);
    let write_status = |member: &TestServer, generation: i64, status: &str| {
        let ready =
            json!({"type": "Ready", "status": status, "reason": "Heat", "message": "too cold"});
        member.patch_status(
            "Kiln",
            &fixture.namespace,
            "big",
            json!({"observedGeneration": generation, "conditions": [ready]}),
        );
    };
    write_status(get_eu_member(), 1, "True");
    write_status(get_us_member(), 1, "False");
    fixture.wait_for_field(
        fixture.hub,
        &custom_object,
        "/status/conditions/0/message",
        "us: too cold",
    );
    write_status(get_us_member(), 1, "True");
    fixture
        .run_kubectl("wait kiln/big --for=condition=Ready --timeout=90s")
        .expect_success();

    fixture.apply_object("pottery.example/v1/Kiln", "big", "spec: {heat: 3}");
    fixture.wait_until_applied(&custom_object);
    write_status(get_eu_member(), 2, "True");
    assert_eq!(
        fixture.wait_for_field(
            fixture.hub,
            &custom_object,
            "/status/conditions/0/message",
            "waiting for us"
        )["status"]["observedGeneration"],
        2
    );
    write_status(get_us_member(), 2, "True");
    fixture.wait_for_field(fixture.hub, &custom_object, "/status/observedGeneration", 3);
}
