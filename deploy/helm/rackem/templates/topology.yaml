{{- $own := .Values.topology }}
{{- if $own.enabled }}
{{- $part := dict "root" $ "part" "topology" }}
{{- $name := include "rackem.name" $part }}
{{- include "rackem.supports" $part }}
---
# Not a Deployment, so that two never write at once.
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "rackem.metadata" $part | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ $name }}
  selector:
    matchLabels: {{- include "rackem.selector" $part | nindent 6 }}
  volumeClaimTemplates: {{- include "rackem.claim" $part | nindent 4 }}
  template:
    metadata: {{- include "rackem.podMetadata" $part | nindent 6 }}
    spec:
      {{- include "rackem.pod" $part | nindent 6 }}
      containers:
        - name: topology
          {{- include "rackem.container" $part | nindent 10 }}
          command:
            - rackem
            - topology
            - serve
            - --dir=/var/lib/rackem/topology
            - --config=/etc/rackem/discovery.toml
            {{- if not (contains "--cert" (join " " $own.args)) }}
            {{- $inside := print $name "." .Release.Namespace }}
            {{- range concat (list $name $inside (print $inside ".svc") (print $inside ".svc.cluster.local")) $own.hosts }}
            - {{ print "--host=" . | quote }}
            {{- end }}
            {{- end }}
          args: {{ toJson $own.args }}
          ports:
            - {name: https, containerPort: 49021}
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
          livenessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
            timeoutSeconds: 10
---
apiVersion: v1
kind: Service
metadata:
  {{- include "rackem.metadata" $part | nindent 2 }}
  annotations: {{ toJson $own.service.annotations }}
spec:
  type: {{ $own.service.type }}
  selector: {{- include "rackem.selector" $part | nindent 4 }}
  ports:
    - {name: https, port: 49021}
{{- end }}
