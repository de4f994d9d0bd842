apiVersion: apps/v1
kind: Deployment
metadata:
  name: aenv-serve
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  # A new release's pods wait for its init Job.
  progressDeadlineSeconds: 1800
  selector:
    matchLabels:
      app.kubernetes.io/component: serve
  template:
    metadata:
      labels:
        app.kubernetes.io/component: serve
    spec:
      automountServiceAccountToken: false
      # Else the Service `aenv` would set AENV_PORT.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      nodeSelector:
        kubernetes.io/arch: amd64
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/component: serve
      containers:
        - name: serve
          image: aenv
          args: [serve, --host=0.0.0.0, --port=8000, --tls-cert=/etc/aenv/tls.crt, --tls-key=/etc/aenv/tls.key]
          envFrom:
            - configMapRef: { name: aenv }
            - secretRef: { name: aenv }
          ports:
            - { name: https, containerPort: 8000 }
          startupProbe:
            httpGet: { path: /healthz, port: https, scheme: HTTPS }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: { path: /healthz, port: https, scheme: HTTPS }
            timeoutSeconds: 5
            failureThreshold: 6
          # Slow to fail: a short outage of the database hits every replica, and sandbox traffic goes on through it.
          readinessProbe:
            httpGet: { path: /readyz, port: https, scheme: HTTPS }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 12
          lifecycle:
            # Until the Service has stopped sending it new connections.
            preStop:
              exec: { command: [sleep, "5"] }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          # A pod sees all of its host's cores, and would start processes for them. Raise these with the requests.
          env:
            - { name: AENV_GATEWAYS, value: "1" }
            - { name: AENV_WEB_PROCESSES, value: "1" }
          resources:
            requests: { cpu: "1", memory: 1Gi }
          volumeMounts:
            - { name: scratch, mountPath: /var/lib/aenv }
            - { name: tls, mountPath: /etc/aenv, readOnly: true }
      volumes:
        - name: scratch
          emptyDir: {}
        - name: tls
          secret: { secretName: aenv-tls, defaultMode: 0440 }
---
apiVersion: v1
kind: Service
metadata:
  name: aenv
spec:
  type: LoadBalancer
  selector:
    app.kubernetes.io/component: serve
  ports:
    - { name: https, port: 443, targetPort: https }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: aenv-serve
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/component: serve
