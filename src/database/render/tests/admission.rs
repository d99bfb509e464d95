use super::*;

fn collect_admission_errors(
    fixture: &RenderFixture,
    old: Option<&Value>,
    new: Option<&Value>,
) -> Vec<String> {
    validate_admission(&fixture.build_catalog(), old, new)
        .err()
        .map(|errors| format_errors(&errors.0))
        .unwrap_or_default()
}

fn collect_update_errors(new: RenderFixture) -> Vec<String> {
    collect_admission_errors(
        &new,
        Some(&RenderFixture::new().database),
        Some(&new.database),
    )
}

fn collect_create_errors(fixture: &RenderFixture, kind: &str) -> Vec<String> {
    collect_admission_errors(
        fixture,
        None,
        fixture.objects.iter().find(|object| object.kind() == kind),
    )
}

#[test]
fn admission_reports_all_database_errors() {
    let fixture = RenderFixture::new()
        .patch_database(
            "/spec",
            "{clusterVersionRef: ledger-9, terminationPolicy: null}",
        )
        .patch_component(
            "
        resources: {requests: {cpu: 1500m, gpu: 1}, limits: {cpu: 1, memory: lots, hugepages-2Mi: \
             2Mi}}
        tls: true
        enabledLogs: [slow, fast]
        services: [{name: Public}]",
        );
    let mut fixture = fixture.with_proxy().patch_database(
        "/spec/componentSpecs/1",
        "{name: main, componentDefRef: cache}",
    );
    fixture.database["spec"]["componentSpecs"][1]["replicas"] = (-1).into();
    let expected = [
        "spec.terminationPolicy: is required",
        "spec.componentSpecs[1].name: \"main\" is a duplicate",
        "spec.clusterVersionRef: ClusterVersion ledger-9 not found",
        "spec.componentSpecs[0].resources.requests.cpu: 1500m exceeds the limit of 1",
        "spec.componentSpecs[0].resources.requests.gpu: only cpu, memory and hugepages-*",
        "spec.componentSpecs[0].resources.limits.memory: \"lots\" is not a quantity",
        "spec.componentSpecs[0].issuer: is required when tls is true",
        "spec.componentSpecs[0].services[0].name: must have only a-z",
        "spec.componentSpecs[1].replicas: must be from 0 to 1000",
        "spec.componentSpecs[1].componentDefRef: ClusterDefinition ledger has no component \
         \"cache\"",
        "spec.componentSpecs[0].enabledLogs[1]: the ClusterDefinition has no logConfigs item \
         \"fast\"",
    ];
    assert_line_prefixes(&fixture.collect_errors(), &expected);
    assert_eq!(
        collect_admission_errors(&fixture, None, Some(&fixture.database)),
        fixture.collect_errors()
    );
}

#[test]
fn admission_error_names_invalid_field() {
    let long_name = format!("name: {}", "a".repeat(48));
    for (fixture, expected) in [
        (
            RenderFixture::new().patch_database("/spec", "{clusterDefinitionRef: other}"),
            &[
                "spec.clusterVersionRef: ClusterVersion ledger-1 is a version of \"ledger\"",
                "spec.clusterDefinitionRef: ClusterDefinition other not found",
            ][..],
        ),
        (
            RenderFixture::new().patch_database("/spec", "clusterVersionRef: null"),
            &["spec.componentSpecs[0]: neither the ClusterDefinition nor"],
        ),
        (
            RenderFixture::new().patch_database("/spec", "componentSpecs: []"),
            &["spec.componentSpecs: requires at least one"],
        ),
        (
            RenderFixture::new().patch_database("/spec", "terminationPolicy: delete"),
            &["spec.terminationPolicy: unknown variant `delete`"],
        ),
        (
            RenderFixture::new().patch_database("/metadata", &long_name),
            &["spec.componentSpecs[0].name: workload name \"aaaa"],
        ),
        (
            RenderFixture::new().patch_database(
                "/metadata",
                "annotations: {kubeblocks.io/extra-env: '{\"A\": 1}'}",
            ),
            &["metadata.annotations[kubeblocks.io/extra-env]: must be"],
        ),
        (
            RenderFixture::new().patch_component("replicas: two"),
            &["spec.componentSpecs[0].replicas: invalid type"],
        ),
        (
            RenderFixture::new().patch_component("{tls: true, issuer: {name: UserProvided}}"),
            &["spec.componentSpecs[0].issuer.secretRef: requires"],
        ),
        (
            RenderFixture::new().patch_component("volumeClaimTemplates: [{name: data}]"),
            &[
                "spec.componentSpecs[0].volumeClaimTemplates[0].spec.resources.requests.storage: \
                 must be a size",
                "spec.componentSpecs[0].volumeClaimTemplates[0].spec.accessModes: is required",
            ],
        ),
    ] {
        assert_line_prefixes(&fixture.collect_errors(), expected);
    }
}

#[test]
fn admission_rejects_specs_that_cause_data_loss() {
    let without_pvc = RenderFixture::new().patch_component("volumeClaimTemplates: null");
    assert_line_prefixes(
        &without_pvc.collect_errors(),
        &["spec.componentSpecs[0].volumeClaimTemplates: volume \"data\" is a data volume"],
    );
    let untyped = without_pvc
        .clone()
        .patch_component_definition("volumeTypes: null")
        .try_render_database();
    assert!(untyped.rendered.is_ok());
    assert_line_prefixes(
        &format_errors(&untyped.warnings),
        &[
            "spec.componentSpecs[0].volumeClaimTemplates: volume \"data\" appears to be a data \
             volume",
        ],
    );
    let accepted =
        without_pvc.patch_database("/metadata", "annotations: {pennant.dev/ephemeral: 'true'}");
    assert_equals_yaml(
        &accepted.render_objects().get_pod_template()["spec"]["volumes"][2],
        "{name: data, emptyDir: {}}",
    );

    let mysql = RenderFixture::new().patch_component_definition("characterType: mysql");
    assert_line_prefixes(
        &mysql.collect_errors(),
        &["spec.componentSpecs[0].replicas: must be 1: replication is not configured"],
    );
    mysql
        .clone()
        .patch_component("replicas: 1")
        .render_objects();
    mysql
        .clone()
        .patch_component_definition("{workloadType: Consensus, consensusSpec: {leader: {}}}")
        .render_objects();
    mysql
        .patch_object(
            "ClusterDefinition",
            "/metadata",
            "annotations: {pennant.dev/self-replicating: 'true'}",
        )
        .render_objects();
}

#[test]
fn admission_rejects_incompatible_storage_updates() {
    let pvc_pointer = "/spec/componentSpecs/0/volumeClaimTemplates/0/spec";
    let size = |size: &str| {
        RenderFixture::new().patch_database(
            pvc_pointer,
            &format!("resources: {{requests: {{storage: {size}}}}}"),
        )
    };
    assert_line_prefixes(
        &collect_update_errors(size("3Gi").patch_component("replicas: 5")),
        &[],
    );
    assert_line_prefixes(&collect_update_errors(size("2048Mi")), &[]);
    assert_line_prefixes(
        &collect_update_errors(size("1Gi")),
        &[
            "spec.componentSpecs[0].volumeClaimTemplates[0].spec.resources.requests.storage: \
             cannot shrink",
        ],
    );
    assert_line_prefixes(
        &collect_update_errors(
            RenderFixture::new().patch_database(pvc_pointer, "storageClassName: fast"),
        ),
        &["spec.componentSpecs[0].volumeClaimTemplates: cannot change"],
    );
    assert_line_prefixes(
        &collect_update_errors(RenderFixture::new().with_proxy()),
        &["spec.componentSpecs[1]: component \"front\" cannot be added"],
    );
    assert_line_prefixes(
        &collect_update_errors(RenderFixture::new().patch_component("name: other")),
        &[
            "spec.componentSpecs: component \"main\" cannot be removed",
            "spec.componentSpecs[0]: component",
        ],
    );
    assert_line_prefixes(
        &collect_update_errors(RenderFixture::new().patch_component("componentDefRef: proxy")),
        &["spec.componentSpecs[0].componentDefRef: cannot change"],
    );
    let redefined = RenderFixture::new()
        .patch_database("/spec", "clusterDefinitionRef: other")
        .patch_component("replicas: -1");
    assert_line_prefixes(
        &collect_update_errors(redefined),
        &["spec.clusterDefinitionRef: cannot change from \"ledger\""],
    );
}

#[test]
fn do_not_terminate_blocks_deletion_and_is_editable_without_definition() {
    let mut fixture =
        RenderFixture::new().patch_database("/spec", "terminationPolicy: DoNotTerminate");
    fixture.objects.clear();
    assert_line_prefixes(
        &collect_admission_errors(&fixture, Some(&fixture.database), None),
        &["spec.terminationPolicy: is DoNotTerminate"],
    );
    let deletable = RenderFixture::new().database;
    assert_line_prefixes(
        &collect_admission_errors(&fixture, Some(&fixture.database), Some(&deletable)),
        &[],
    );
    assert_line_prefixes(
        &collect_admission_errors(&fixture, Some(&deletable), None),
        &[],
    );
}

#[test]
fn admission_rejects_invalid_cluster_definitions() {
    let variable = |source: &str| {
        format!(
            "componentDefRef: [{{componentDefName: proxy, componentRefEnv: [{{name: A, \
             {source}}}]}}]"
        )
    };
    let field = "componentDefRef[0].componentRefEnv[0]";
    for (patch, expected) in [
        (
            "workloadType: Consensus".to_owned(),
            "consensusSpec: is required".to_owned(),
        ),
        (
            "{workloadType: Consensus, consensusSpec: {leader: {replicas: 2}}}".into(),
            "consensusSpec.leader.replicas".into(),
        ),
        (
            "{workloadType: Consensus, consensusSpec: {leader: {}, followers: [{replicas: 1}]}}"
                .into(),
            "consensusSpec.followers".into(),
        ),
        (
            "rsmSpec: {roles: [{name: follower}]}".into(),
            "rsmSpec.roles: requires a named role".into(),
        ),
        (
            "configSpecs: [{name: a, volumeName: v}, {name: b, volumeName: v}]".into(),
            "configSpecs[1].volumeName: \"v\" is a duplicate".into(),
        ),
        (
            variable("value: a, valueFrom: {type: ServiceRef}"),
            format!("{field}: requires exactly one"),
        ),
        (
            variable("valueFrom: {type: FieldRef}"),
            format!("{field}.valueFrom.fieldPath: is required"),
        ),
        (
            variable("valueFrom: {type: HeadlessServiceRef}"),
            format!("{field}.valueFrom.type: HeadlessServiceRef cannot"),
        ),
    ] {
        let fixture = RenderFixture::new().patch_component_definition(&patch);
        assert_line_prefixes(
            &collect_create_errors(&fixture, "ClusterDefinition"),
            &[&format!("spec.componentDefs[0].{expected}")],
        );
        assert!(
            fixture.collect_errors()[0]
                .starts_with("ClusterDefinition ledger, spec.componentDefs[0].")
        );
    }
}

#[test]
fn admission_rejects_invalid_cluster_versions() {
    let edited = RenderFixture::new()
        .patch_object(
            "ClusterVersion",
            "/spec/componentVersions/0",
            "componentDefRef: cache",
        )
        .patch_component_definition("podSpec: null");
    let expected = [
        "spec.componentVersions[0].componentDefRef: ClusterDefinition ledger has no",
        "spec.componentVersions: requires containers for \"server\"",
    ];
    assert_line_prefixes(&collect_create_errors(&edited, "ClusterVersion"), &expected);
    let orphan =
        RenderFixture::new().patch_object("ClusterVersion", "/spec", "clusterDefinitionRef: other");
    let expected = [
        "spec.clusterDefinitionRef: ClusterDefinition other not found",
        "spec: cannot change",
    ];
    assert_line_prefixes(
        &collect_admission_errors(
            &orphan,
            Some(&RenderFixture::new().objects[1]),
            Some(&orphan.objects[1]),
        ),
        &expected,
    );
}

#[test]
fn admission_warns_about_ignored_fields() {
    let fixture = RenderFixture::new()
        .patch_component_definition(
            "{colour: red, systemAccounts: {}, logConfigs: [{name: slow, filePathPattern: \
             /var/slow.log}]}",
        )
        .patch_database("/spec", "backup: {enabled: true}");
    let result = fixture.try_render_database();
    assert!(result.rendered.is_ok());
    let expected = [
        "ClusterDefinition ledger, spec.componentDefs[0].colour: unknown field",
        "ClusterDefinition ledger, spec.componentDefs[0].systemAccounts: has no effect",
        "ClusterDefinition ledger, spec.componentDefs[0].logConfigs[0].filePathPattern: is not on \
         a volume",
        "spec.backup: has no effect",
    ];
    assert_line_prefixes(&format_errors(&result.warnings), &expected);
}

#[test]
fn admission_warns_about_unresolved_credential_placeholders() {
    let credential = "{port: $(SVC_PORT_slq), host: $(SVC_FDQN), dsn: $(CONN_CREDENTIAL).user, \
                      proxy: $(SVC_PORT_http)}";
    let fixture = RenderFixture::new()
        .patch_object(
            "ClusterDefinition",
            "/spec/connectionCredential",
            credential,
        )
        .patch_object(
            "ClusterDefinition",
            "/spec/componentDefs/1",
            "service: {ports: [{name: http, port: 80}]}",
        );
    let expected = [
        "ClusterDefinition ledger, spec.connectionCredential.dsn: $(CONN_CREDENTIAL) references \
         no key",
        "ClusterDefinition ledger, spec.connectionCredential.host: $(SVC_FDQN) is not a \
         placeholder",
        "ClusterDefinition ledger, spec.connectionCredential.port: $(SVC_PORT_slq) references no \
         service port",
        "spec.componentSpecs[0]: for this component, the definition's \
         spec.connectionCredential.proxy: $(SVC_PORT_http)",
    ];
    assert_line_prefixes(
        &format_errors(&fixture.try_render_database().warnings),
        &expected,
    );
}
