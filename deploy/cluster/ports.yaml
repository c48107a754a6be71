# A Service takes no range, so this lists each port of `ports` in respguard.toml.
apiVersion: v1
kind: Service
metadata:
  name: respguard
spec:
  ports:
    - { name: node-7100, port: 7100 }
    - { name: node-7101, port: 7101 }
    - { name: node-7102, port: 7102 }
    - { name: node-7103, port: 7103 }
    - { name: node-7104, port: 7104 }
    - { name: node-7105, port: 7105 }
    - { name: node-7106, port: 7106 }
    - { name: node-7107, port: 7107 }
    - { name: node-7108, port: 7108 }
    - { name: node-7109, port: 7109 }
    - { name: node-7110, port: 7110 }
    - { name: node-7111, port: 7111 }
    - { name: node-7112, port: 7112 }
    - { name: node-7113, port: 7113 }
    - { name: node-7114, port: 7114 }
    - { name: node-7115, port: 7115 }
