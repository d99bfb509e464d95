# The specs of the hub's MutatingAdmissionPolicies, by name. `restore_original_object` is their inverse.
#
# A field that would act on the hub moves to the annotation `original.pennant.dev/PATH`, where PATH is below `spec`.
# Its ownership in managedFields moves with it. So a server-side apply that omits the field prunes the annotation, and
# an apply that sets the field again conflicts with nobody.
#
# A policy that moves fields defines these variables, and the shared ones do the rest:
#   current   PATH -> value, for the fields of the incoming object
#   written   the part of `current` that has to move
#   obsolete  the PATHs whose saved values this request invalidates
#   subtrees  what is removed when a PATH at or below `path` moves: its JSON pointer, its pointer in a field set, the
#             indexes of its owners in managedFields, and an optional placeholder
shared:
  - &annotations {name: annotations, expression: "object.metadata.?annotations.orValue({})"}
  - &fieldSets {name: fieldSets, expression: "object.metadata.?managedFields.orValue([]).map(e, e.?fieldsV1.orValue({}))"}
  - &specSets {name: specSets, expression: "variables.fieldSets.map(s, s[?'f:spec'].orValue({}))"}
  - &annotationSets
    name: annotationSets
    expression: variables.fieldSets.map(s, s[?'f:metadata'][?'f:annotations'].orValue({}))
  - &saved
    name: saved
    expression: >-
      variables.annotations.transformMapEntry(k, v, k.startsWith('original.pennant.dev/'), {k.split('/')[1]: v})
  # A client-side apply sends every moved field of its manifest, since the stored object lacks them.
  - &reapplied
    name: reapplied
    expression: >-
      ['kubectl.kubernetes.io/last-applied-configuration'].all(a, oldObject != null && a in variables.annotations &&
        oldObject.metadata.?annotations[?a].orValue('') != variables.annotations[a] &&
        !variables.annotations[a].contains('"original.pennant.dev/'))
  - &stale
    name: stale
    expression: >-
      variables.saved.filter(k, !(k in variables.written) && (k in variables.obsolete || (
        variables.reapplied && variables.current[?k].orValue('') != variables.saved[k] &&
        variables.annotationSets.exists(i, s, ('f:original.pennant.dev/' + k) in s &&
          object.metadata.managedFields[i].manager == request.options.?fieldManager.orValue('')))))
  - &original
    name: original
    expression: >-
      (variables.saved.filter(k, !(k in variables.stale) && !(k in variables.written)) + variables.written.map(k, k))
        .transformMapEntry(i, k, {k: k in variables.written ? variables.written[k] : variables.saved[k]})
  # A Service can have thousands of ports and an expression's cost is limited, so these look up keys in maps.
  - &subtreeByPath {name: subtreeByPath, expression: "variables.subtrees.transformMapEntry(i, t, {string(t.path): t})"}
  - &nested {name: nested, expression: "variables.written.filter(k, !(k in variables.subtreeByPath))"}
  - &moved
    name: moved
    expression: >-
      variables.subtrees.filter(t, t.path in variables.written || variables.nested.exists(k, k.startsWith(t.path + '.')))
  # For each entry of managedFields, the annotations that it gains and those that it loses.
  - &gained
    name: gained
    expression: >-
      variables.fieldSets.transformList(i, s, variables.written.transformMapEntry(k, v,
        k in variables.subtreeByPath
          ? i in variables.subtreeByPath[k].owners
          : variables.moved.exists(t, i in t.owners && k.startsWith(t.path + '.')),
        {'f:original.pennant.dev/' + k: true}))
  - &lost
    name: lost
    expression: >-
      (variables.stale + variables.written.filter(k, variables.saved[?k].orValue('') != variables.written[k]))
        .transformMapEntry(i, k, {'f:original.pennant.dev/' + k: true})
  - &hubOnly {name: hubOnly, expression: "object.metadata.?labels[?'pennant.dev/hub-only'].orValue('') == 'true'"}
  - &moveFields
    patchType: JSONPatch
    jsonPatch:
      expression: >-
        variables.hubOnly ? [] :
        (has(object.metadata.annotations) ? [] : [JSONPatch{op: 'add', path: '/metadata/annotations', value: {}}]) +
        variables.stale.map(k, JSONPatch{op: 'remove', path: '/metadata/annotations/original.pennant.dev~1' + k}) +
        variables.written.map(k,
          JSONPatch{op: 'add', path: '/metadata/annotations/original.pennant.dev~1' + k, value: variables.written[k]}) +
        variables.moved.map(t, has(t.placeholder)
          ? JSONPatch{op: 'replace', path: string(t.pointer), value: t.placeholder}
          : JSONPatch{op: 'remove', path: string(t.pointer)}) +
        variables.moved.filter(t, size(t.owners) > 0).map(t,
          JSONPatch{op: 'remove', path: '/metadata/managedFields/%d/fieldsV1/f:spec/%s'.format([t.owners[0], t.set])}) +
        variables.fieldSets.transformList(i, s, size(variables.gained[i]) > 0 && !('f:metadata' in s),
          JSONPatch{op: 'add', path: '/metadata/managedFields/%d/fieldsV1/f:metadata'.format([i]), value: {}}) +
        variables.annotationSets.transformList(i, s, size(variables.gained[i]) > 0 || s.exists(k, k in variables.lost),
          JSONPatch{op: 'add', path: '/metadata/managedFields/%d/fieldsV1/f:metadata/f:annotations'.format([i]),
            value: (s.filter(k, !(k in variables.lost) && !(k in variables.gained[i])) + variables.gained[i].map(k, k))
              .transformMapEntry(j, k, {k: {}})})
  - &removeSavedValues
    patchType: JSONPatch
    jsonPatch:
      expression: >-
        variables.saved.filter(k, variables.hubOnly)
          .map(k, JSONPatch{op: 'remove', path: '/metadata/annotations/original.pennant.dev~1' + k})

policies:
  # An API server skips a webhook that has a false match condition.
  webhooks.pennant.dev:
    matchConstraints:
      resourceRules:
        - apiGroups: [admissionregistration.k8s.io]
          apiVersions: [v1]
          operations: [CREATE, UPDATE]
          resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations]
    variables:
      - *hubOnly
      - {name: webhooks, expression: "object.?webhooks.orValue([])"}
    mutations:
      - patchType: JSONPatch
        jsonPatch:
          expression: >-
            variables.webhooks.transformList(i, w, JSONPatch{op: 'add', path: '/webhooks/%d/matchConditions'.format([i]),
              value: w.?matchConditions.orValue([]).filter(c, c.name != 'pennant.dev/disabled-on-hub') +
                (variables.hubOnly || !has(w.clientConfig.service) ? [] :
                  [dyn({'name': 'pennant.dev/disabled-on-hub', 'expression': 'false'})])})

  # An APIService without a Service is local, and so always available.
  api-services.pennant.dev:
    matchConstraints:
      resourceRules:
        - {apiGroups: [apiregistration.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [apiservices]}
    matchConditions:
      - name: has-service
        expression: has(object.spec.service) || object.metadata.?annotations[?'original.pennant.dev/service.name'].hasValue()
    variables:
      - *hubOnly
      - *annotations
      - *fieldSets
      - *specSets
      - *annotationSets
      - *saved
      - name: current
        expression: >-
          {
            ?'service.namespace': object.spec.?service.?namespace,
            ?'service.name': object.spec.?service.?name,
            ?'service.port': object.spec.?service.?port,
            ?'caBundle': object.spec.?caBundle,
            ?'insecureSkipTLSVerify': object.spec.?insecureSkipTLSVerify
          }.transformMap(k, v, string(v))
      # A patch of only the name or the namespace is given the default port, which must not replace the saved one.
      - name: written
        expression: >-
          variables.current.transformMap(k, v, !(k == 'service.port' && v == '443' && k in variables.saved &&
            ('service.name' in variables.current) != ('service.namespace' in variables.current)), v)
      - name: obsolete
        expression: >-
          ('caBundle' in variables.written ? ['insecureSkipTLSVerify'] : []) +
          ('insecureSkipTLSVerify' in variables.written ? ['caBundle'] : [])
      - name: subtrees
        expression: >-
          ['service', 'caBundle', 'insecureSkipTLSVerify'].map(f, {
            'path': dyn(f), 'pointer': dyn('/spec/' + f), 'set': dyn('f:' + f),
            'owners': dyn(variables.specSets.transformList(i, s, ('f:' + f) in s, i))})
      - *reapplied
      - *stale
      - *original
      - *subtreeByPath
      - *nested
      - *moved
      - *gained
      - *lost
    mutations:
      - *moveFields
      - patchType: JSONPatch
        jsonPatch:
          expression: >-
            !variables.hubOnly ? [] : [
              JSONPatch{op: 'add', path: '/spec/service', value: variables.original.transformMapEntry(k, v,
                k.startsWith('service.'), {k.split('.')[1]: k == 'service.port' ? dyn(int(v)) : dyn(v)})},
              JSONPatch{op: 'add', path: '/spec/caBundle', value: variables.original[?'caBundle'].orValue('')},
              JSONPatch{op: 'add', path: '/spec/insecureSkipTLSVerify',
                value: variables.original[?'insecureSkipTLSVerify'].orValue('') == 'true'}
            ]
      - *removeSavedValues

  # Without its webhook, a conversion only changes apiVersion and prunes what the other schema lacks. So a version whose
  # schema differs from the storage version's is not served, and is marked by a printer column: `versions` is atomic,
  # so a marker inside it cannot become stale.
  conversions.pennant.dev:
    matchConstraints:
      resourceRules:
        - apiGroups: [apiextensions.k8s.io]
          apiVersions: [v1]
          operations: [CREATE, UPDATE]
          resources: [customresourcedefinitions]
    matchConditions:
      - name: has-webhook
        expression: >-
          object.spec.?conversion.?webhook.hasValue() ||
          object.metadata.?annotations[?'original.pennant.dev/conversion.strategy'].hasValue() ||
          object.spec.?versions.orValue([]).exists(v,
            v.?additionalPrinterColumns.orValue([]).exists(c, c.name == 'pennant.dev/disabled-on-hub'))
    variables:
      - *hubOnly
      - *annotations
      - *fieldSets
      - *specSets
      - *annotationSets
      - *saved
      - {name: webhook, expression: "object.spec.?conversion.?webhook.orValue({})"}
      - {name: service, expression: "variables.webhook.?clientConfig.?service.orValue({})"}
      - name: current
        expression: >-
          {
            ?'conversion.strategy': object.spec.conversion.strategy == 'Webhook' ? optional.of(dyn('Webhook')) : optional.none(),
            ?'conversion.webhook.conversionReviewVersions': variables.webhook.?conversionReviewVersions.optMap(l, dyn(l == null ? '' : l.join(','))),
            ?'conversion.webhook.clientConfig.url': variables.webhook.?clientConfig.?url,
            ?'conversion.webhook.clientConfig.caBundle': variables.webhook.?clientConfig.?caBundle,
            ?'conversion.webhook.clientConfig.service.namespace': variables.service.?namespace,
            ?'conversion.webhook.clientConfig.service.name': variables.service.?name,
            ?'conversion.webhook.clientConfig.service.path': variables.service.?path,
            ?'conversion.webhook.clientConfig.service.port': variables.service.?port
          }.transformMap(k, v, string(v) != '', string(v))
      # A patch of a part of the service is given the default port, which must not replace the saved one.
      - name: written
        expression: >-
          variables.current.transformMap(k, v, !(k.endsWith('.port') && v == '443' && k in variables.saved &&
            ['.namespace', '.name', '.path'].exists(f, variables.current.exists(c, c.endsWith(f))) &&
            !['.namespace', '.name'].all(f, variables.current.exists(c, c.endsWith(f)))), v)
      - name: obsolete
        expression: >-
          variables.saved.filter(k, (k.endsWith('.url') && size(variables.service) > 0) ||
            (k.contains('.service.') && variables.webhook.?clientConfig.?url.hasValue()))
      - name: subtrees
        expression: >-
          ['strategy', 'webhook'].map(f, {
            'path': dyn('conversion.' + f), 'pointer': dyn('/spec/conversion/' + f), 'set': dyn('f:conversion/f:' + f),
            'owners': dyn(variables.specSets.transformList(i, s, s[?'f:conversion'][?('f:' + f)].hasValue(), i)),
            ?'placeholder': f == 'strategy' ? optional.of(dyn('None')) : optional.none()})
      - *reapplied
      - *stale
      - *original
      - *subtreeByPath
      - *nested
      - *moved
      - *gained
      - *lost
      - {name: versions, expression: "object.spec.?versions.orValue([])"}
      - {name: columns, expression: "variables.versions.map(v, v.?additionalPrinterColumns.orValue([]))"}
      - {name: marked, expression: "variables.columns.map(l, l.exists(c, c.name == 'pennant.dev/disabled-on-hub'))"}
      - name: disabled
        expression: >-
          variables.versions.transformList(i, v, !variables.hubOnly && 'conversion.strategy' in variables.original &&
            (v.served || variables.marked[i]) && variables.versions.exists(s, s.storage && s.?schema != v.?schema))
      - name: changed
        expression: variables.versions.transformList(i, v, variables.disabled[i] || variables.marked[i], i)
    mutations:
      - *moveFields
      - patchType: JSONPatch
        jsonPatch:
          expression: >-
            !variables.hubOnly || !('conversion.strategy' in variables.original) ? [] : [
              JSONPatch{op: 'add', path: '/spec/conversion/strategy', value: 'Webhook'},
              JSONPatch{op: 'add', path: '/spec/conversion/webhook', value: {'clientConfig': {}}}
            ] + (variables.original.exists(k, k.contains('.service.'))
              ? [JSONPatch{op: 'add', path: '/spec/conversion/webhook/clientConfig/service', value: {}}] : []) +
            variables.original.transformList(k, v, JSONPatch{op: 'add', path: '/spec/' + k.replace('.', '/'),
              value: k.endsWith('.port') ? dyn(int(v)) : k.endsWith('Versions') ? dyn(v.split(',')) : dyn(v)})
      - *removeSavedValues
      - patchType: JSONPatch
        jsonPatch:
          expression: >-
            variables.changed.map(i,
              JSONPatch{op: 'add', path: '/spec/versions/%d/served'.format([i]), value: !variables.disabled[i]}) +
            variables.changed.map(i, JSONPatch{op: 'add', path: '/spec/versions/%d/additionalPrinterColumns'.format([i]),
              value: variables.columns[i].filter(c, c.name != 'pennant.dev/disabled-on-hub') + (!variables.disabled[i] ? [] :
                [dyn({'name': 'pennant.dev/disabled-on-hub', 'type': 'string', 'jsonPath': '.metadata.name'})])}) +
            variables.specSets.transformList(i, s, size(variables.changed) > 0 && 'f:versions' in s,
              JSONPatch{op: 'remove', path: '/metadata/managedFields/%d/fieldsV1/f:spec/f:versions'.format([i])})

  # An API server ignores a FlowSchema whose priority level does not exist.
  flow-schemas.pennant.dev:
    matchConstraints:
      resourceRules:
        - {apiGroups: [flowcontrol.apiserver.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [flowschemas]}
    matchConditions:
      - name: is-not-built-in
        expression: "!object.metadata.?annotations[?'apf.kubernetes.io/autoupdate-spec'].hasValue()"
    variables:
      - *hubOnly
      - *annotations
      - *fieldSets
      - *specSets
      - *annotationSets
      - *saved
      - {name: current, expression: "{'priorityLevelConfiguration.name': string(object.spec.priorityLevelConfiguration.name)}"}
      - {name: written, expression: "variables.current.transformMap(k, v, !(v in ['', 'pennant-disabled-on-hub']), v)"}
      - {name: obsolete, expression: "[]"}
      - name: subtrees
        expression: >-
          [{
            'path': dyn('priorityLevelConfiguration.name'), 'pointer': dyn('/spec/priorityLevelConfiguration/name'),
            'set': dyn('f:priorityLevelConfiguration/f:name'), 'placeholder': dyn('pennant-disabled-on-hub'),
            'owners': dyn(variables.specSets.transformList(i, s, s[?'f:priorityLevelConfiguration'][?'f:name'].hasValue(), i))
          }]
      - *reapplied
      - *stale
      - *original
      - *subtreeByPath
      - *nested
      - *moved
      - *gained
      - *lost
    mutations:
      - *moveFields
      - patchType: JSONPatch
        jsonPatch:
          expression: >-
            variables.original.transformList(k, v, variables.hubOnly,
              JSONPatch{op: 'add', path: '/spec/priorityLevelConfiguration/name', value: v})
      - *removeSavedValues

  # Addresses and node ports are allocated by each member. The hub allocates values of its own in their place, so only
  # a value that differs from the stored one was written by this request.
  services.pennant.dev:
    matchConstraints:
      resourceRules:
        - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [services]}
    matchConditions:
      - name: is-not-api-server
        expression: request.namespace != 'default' || object.metadata.?name.orValue('') != 'kubernetes'
      - name: is-not-hub-only
        expression: object.metadata.?labels[?'pennant.dev/hub-only'].orValue('') != 'true'
      # The API server's own message for a duplicate port is clearer. The check is quadratic.
      - name: has-unique-ports
        expression: >-
          [object.spec.?ports.orValue([])].all(ports, size(ports) > 100 ||
            ports.all(p, ports.exists_one(q, q.port == p.port && q.protocol == p.protocol)))
      - name: has-allocation
        expression: >-
          object.metadata.?annotations.orValue({}).exists(k, k.startsWith('original.pennant.dev/')) ||
          ['clusterIP', 'clusterIPs', 'healthCheckNodePort'].exists(f, f in object.spec &&
            (oldObject == null || oldObject.spec[?f] != object.spec[?f])) ||
          object.spec.type in ['NodePort', 'LoadBalancer'] ||
          (!has(object.spec.clusterIP) &&
            object.metadata.?managedFields.orValue([]).exists(e, e.?fieldsV1[?'f:spec'][?'f:clusterIP'].hasValue()))
    variables:
      - {name: hubOnly, expression: "false"}
      - *annotations
      - *fieldSets
      - *specSets
      - *annotationSets
      - *saved
      - {name: specs, expression: "[object.spec, oldObject == null ? dyn({}) : oldObject.spec]"}
      - {name: ports, expression: "variables.specs.map(s, s.?ports.orValue([]))"}
      - {name: portPaths, expression: "variables.ports.map(l, l.map(p, 'ports.%d.%s.nodePort'.format([p.port, p.protocol])))"}
      - name: allocations
        expression: >-
          variables.specs.transformList(n, s, (
            ['clusterIP', 'healthCheckNodePort'].filter(f, f in s).map(f, [f, string(s[f])]) +
            (has(s.clusterIPs) ? [['clusterIPs', s.clusterIPs.join(',')]] : []) +
            variables.ports[n].transformList(i, p, has(p.nodePort),
              [variables.portPaths[n][i], string(p.nodePort)])
          ).transformMapEntry(i, pair, {pair[0]: pair[1]}))
      - {name: current, expression: "variables.allocations[0]"}
      - {name: previous, expression: "variables.allocations[1]"}
      # The PATHs that this type of Service has. Any other is left for the API server to reject.
      - name: allowed
        expression: >-
          ((object.spec.type == 'ExternalName' ? [] : ['clusterIP', 'clusterIPs']) +
          (object.spec.type in ['NodePort', 'LoadBalancer'] ? variables.portPaths[0] : []) +
          (object.spec.type == 'LoadBalancer' && object.spec.externalTrafficPolicy == 'Local' ? ['healthCheckNodePort'] : []))
          .transformMapEntry(i, k, {string(k): true})
      # For each PATH, the PATHs at which the stored object has the same value. A renumbered port has another.
      - {name: removed, expression: "variables.previous.filter(k, !(k in variables.current))"}
      - name: origins
        expression: >-
          variables.current.transformMap(k, v, variables.previous[?k].orValue('') == v ? [k] :
            k in variables.previous ? [] : variables.removed.filter(p, variables.previous[p] == v))
      # A created object that has saved values is a copy from another hub, with that hub's allocations.
      - name: written
        expression: >-
          variables.current.transformMap(k, v, k in variables.allowed && !(k in variables.origins[k]) &&
            (k.startsWith('clusterIP') ? v.split(',').all(a, isIP(a)) : int(v) > 0 && int(v) < 65536) &&
            (size(variables.origins[k]) == 0 || variables.origins[k][0] in variables.saved),
            size(variables.origins[k]) > 0 ? variables.saved[variables.origins[k][0]] :
              oldObject == null ? variables.saved[?k].orValue(v) : v)
      - name: subtrees
        expression: >-
          ['clusterIP', 'clusterIPs', 'healthCheckNodePort'].map(f, {
            'path': dyn(f), 'pointer': dyn('/spec/' + f), 'set': dyn('f:' + f),
            'owners': dyn(variables.specSets.transformList(i, s, ('f:' + f) in s, i))}) +
          variables.ports[0].map(p, 'k:{"port":%d,"protocol":"%s"}'.format([p.port, p.protocol])).transformList(n, key, {
            'path': dyn(variables.portPaths[0][n]), 'pointer': dyn('/spec/ports/%d/nodePort'.format([n])),
            'set': dyn('f:ports/' + key + '/f:nodePort'),
            'owners': dyn(variables.specSets.transformList(i, s, s[?'f:ports'][?key][?'f:nodePort'].hasValue(), i))})
      - *subtreeByPath
      - name: obsolete
        expression: >-
          variables.saved.filter(k, !(k in variables.allowed) || (k in variables.previous && !(k in variables.current)) ||
            size(variables.subtreeByPath[k].owners) > 0)
      - *reapplied
      - *stale
      - *nested
      - *moved
      - *gained
      - *lost
    mutations:
      - *moveFields
      # An apply owns a field that it sets to null or "". The value that the hub then allocates is not its user's.
      - patchType: JSONPatch
        jsonPatch:
          expression: >-
            variables.subtrees.filter(t, size(t.owners) > 0 && !(t.path in variables.current)).map(t,
              JSONPatch{op: 'remove', path: '/metadata/managedFields/%d/fieldsV1/f:spec/%s'.format([t.owners[0], t.set])})
