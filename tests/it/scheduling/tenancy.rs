//! Tests of the operational commands for a user with permissions in one namespace.

use super::*;
use crate::harness::create_temp_directory;

#[test]
fn tenant_reads_namespace_status_but_cannot_cordon_or_drain() {
    let fixture = SchedulingFixture::with_shared_hub();
    let config_map = fixture.apply_object("v1/ConfigMap", "ledger", "");
    fixture.apply_propagation_policy("p", &[&config_map], EU_PLACEMENT);
    fixture.wait_until_applied(&config_map);
    fixture.apply_object("v1/ServiceAccount", "tenant", "");
    fixture.apply_object(
        "rbac.authorization.k8s.io/v1/Role",
        "tenant",
        "rules: [{apiGroups: ['*'], resources: ['*'], verbs: ['*']}]",
    );
    fixture
        .run_kubectl(&format!(
            "create rolebinding tenant --role tenant --serviceaccount {}:tenant",
            fixture.namespace
        ))
        .expect_success();
    let mut config: Value =
        serde_json::from_str(&std::fs::read_to_string(fixture.hub.get_kubeconfig_path()).unwrap())
            .unwrap();
    config["users"][0]["user"]["token"] = fixture
        .run_kubectl("create token tenant")
        .expect_success()
        .trim()
        .into();
    let kubeconfig_path = create_temp_directory("tenant").join("kubeconfig");
    std::fs::write(&kubeconfig_path, config.to_string()).unwrap();
    let run_as_tenant = |command: &str| {
        fixture.run_pennant(&format!(
            "{command} --kubeconfig {}",
            kubeconfig_path.display()
        ))
    };

    wait_until("the tenant's RoleBinding is effective", || {
        run_as_tenant("status").exit_code == 0
    });
    let status = run_as_tenant("status").expect_success();
    assert!(
        status.contains("configmap/ledger") && !status.contains("MEMBER"),
        "{status}"
    );
    for command in ["cordon eu", "drain eu"] {
        assert!(
            run_as_tenant(command)
                .expect_failure()
                .contains("forbidden"),
            "{command}"
        );
    }

    // Planning also needs the cluster-scoped configuration, but no access to other namespaces.
    let role = &fixture.namespace;
    let groups = "cluster.karmada.io, policy.karmada.io, config.karmada.io, pennant.dev, \
                  apps.kubeblocks.io";
    let kinds = "clusters, clusterpropagationpolicies, clusteroverridepolicies, clusterrolloutpolicies, \
                 resourceinterpretercustomizations, clusterdefinitions, clusterversions, configconstraints";
    fixture.hub.apply_objects(parse_flow_map(&format!(
        "apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {{name: {role}}}, \
         rules: [{{apiGroups: [{groups}], resources: [{kinds}], verbs: [list]}}]"
    )));
    fixture
        .run_kubectl(&format!(
            "create clusterrolebinding {role} --clusterrole {role} --serviceaccount {role}:tenant"
        ))
        .expect_success();
    wait_until("the tenant can run explain", || {
        let output = run_as_tenant("explain cm/ledger");
        if output.stdout.contains("Claimed by") {
            Ok(())
        } else {
            Err(output.stderr)
        }
    });
    run_as_tenant("wait cm/ledger --for applied --timeout 90s").expect_success();
    run_as_tenant("rebalance --all --dry-run").expect_success();
}
