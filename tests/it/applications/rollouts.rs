//! An Application under a rollout policy.

use serde_json::{Value, json};

use super::ApplicationFixture;
use crate::harness::{
    TestHub, assert_stays_true, get_ap_member, get_eu_member, get_us_member, wait_until,
};

const ROLLOUT_NAME: &str = "web-application.pennant.dev";

fn build_values(name: &str, tag: &str) -> Value {
    let hooks = json!({"migrate": {"events": "pre-upgrade"}});
    json!({"name": name, "tag": tag, "workload": true, "generate": true, "hooks": hooks})
}

#[test]
fn rollout_stops_failed_migration_at_canary_and_prunes_after_replacement() {
    let (eu, us, ap) = (get_eu_member(), get_us_member(), get_ap_member());
    let fixture = ApplicationFixture::from_hub(TestHub::start_with_members());
    let ApplicationFixture { hub, namespace, .. } = &fixture;
    hub.apply_objects(format!(
        "{{apiVersion: pennant.dev/v1alpha1, kind: RolloutPolicy, metadata: {{name: waves, namespace: {namespace}}},
          spec: {{resourceSelectors: [{{apiVersion: pennant.dev/v1alpha1, kind: Application}}],
            waves: [{{name: canary, clusters: {{clusterNames: [eu]}}}}, {{name: fleet, approval: true}}]}}}}"
    ));
    let wait_for_phase = |phase: &str| {
        let rollout = hub.wait_for_object("Rollout", namespace, ROLLOUT_NAME, |rollout| {
            rollout["status"]["phase"] == phase
        });
        rollout["status"].clone()
    };
    let apply_values = |name: &str, tag: &str| {
        hub.apply_objects(fixture.build_application("web", "1.0.0", build_values(name, tag)))
    };
    fixture.apply_placement(&["eu", "us"]);
    let application = apply_values("old", "1");
    let approve_fleet_wave = || {
        hub.wait_for_object("Rollout", namespace, ROLLOUT_NAME, |rollout| {
            rollout["status"]["message"] == "wave fleet waits for approval"
        });
        let objects = us.list_objects("Job", namespace);
        assert_eq!(objects, [Value::Null; 0], "a hook ran before the approval");
        hub.run_pennant(&["rollout", "approve", ROLLOUT_NAME, "-n", namespace])
            .expect_success();
    };
    fixture.set_available_status(eu, "old", "1");
    approve_fleet_wave();
    fixture.set_available_status(us, "old", "1");
    let installed_revision = wait_for_phase("Complete")["revision"].as_u64().unwrap();

    // The failed migration changes no object of the canary, and nothing on the other member.
    let kinds = ["Deployment", "ConfigMap", "Secret", "Job"];
    let list_us_objects = || kinds.map(|kind| us.list_objects(kind, namespace));
    let us_objects = list_us_objects();
    apply_values("new", "2");
    fixture.wait_for_hook(eu, "migrate", "2");
    let diff = hub.run_pennant(&["rollout", "diff", ROLLOUT_NAME, "-n", namespace]);
    for expected in ["hook:2", "delete Deployment", "create Deployment"] {
        assert!(
            diff.stdout.contains(expected),
            "{}{}",
            diff.stdout,
            diff.stderr
        );
    }
    // The wave fails long before its progress deadline, and a retry runs the hook again.
    let fail_migration = || {
        fixture.fail_hook(eu, "migrate", "2");
        let status = wait_for_phase("RolledBack");
        assert_eq!(status["revision"], installed_revision + 1);
        let message = status["message"].as_str().unwrap();
        assert!(
            message.contains("wave canary failed: eu (") && message.contains("migrate failed"),
            "{message}"
        );
    };
    fail_migration();
    fixture.wait_for_state(&application, "eu", "Held", "the rollout pins revision");
    hub.run_pennant(&["rollout", "retry", ROLLOUT_NAME, "-n", namespace])
        .expect_success();
    fail_migration();
    fixture.wait_for_state(&application, "eu", "Held", "the rollout pins revision");
    assert_eq!(fixture.get_tag(eu, "old").unwrap(), "1");
    assert_eq!(fixture.get_tag(eu, "new"), None);
    assert_eq!(list_us_objects(), us_objects);
    let job = eu.get_object("Job", namespace, "migrate").unwrap();
    assert_eq!(job["status"]["failed"], 1, "the rollback ran a hook");

    // A member that joins now gets the stable revision, with a password of its own.
    fixture.apply_placement(&["eu", "us", "ap"]);
    fixture.set_available_status(ap, "old", "1");
    let [eu_secret, ap_secret] =
        [eu, ap].map(|member| member.wait_for_object("Secret", namespace, "web", |_| true));
    assert_ne!(eu_secret["data"], ap_secret["data"]);

    // A renamed workload remains until its replacement is healthy, and the removal limit applies.
    fixture.restart_controller(&["--removal-limit=1"]);
    apply_values("new", "3");
    fixture.complete_hook(eu, "migrate", "3");
    eu.wait_for_object("Deployment", namespace, "new", |_| true);
    hub.wait_for_object("ResourceBinding", namespace, ROLLOUT_NAME, |binding| {
        binding["spec"]["leaving"][0]["action"] == "Braked"
    });
    fixture.restart_controller(&[]);
    wait_until("the removals are approved", || {
        let output = hub.run_pennant(&["rollout", "approve", "--removals", "-n", namespace]);
        (output.exit_code == 0).then_some(()).ok_or(output.stderr)
    });
    assert_stays_true("the old workload remains", || {
        eu.get_object("Deployment", namespace, "old").is_some() && list_us_objects() == us_objects
    });
    fixture.set_available_status(eu, "new", "3");
    eu.wait_for_deletion("Deployment", namespace, "old");
    approve_fleet_wave();
    for member in [us, ap] {
        fixture.complete_hook(member, "migrate", "3");
        fixture.set_available_status(member, "new", "3");
        member.wait_for_deletion("ConfigMap", namespace, "old");
    }
    assert_eq!(
        wait_for_phase("Complete")["revision"],
        installed_revision + 2
    );
}
