<!-- The Apache Ignite that ./dev fetches for the tests and for ./dev ignite. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>covey</groupId>
  <artifactId>ignite-nodes</artifactId>
  <version>1</version>
  <packaging>pom</packaging>
  <dependencies>
    <dependency>
      <groupId>org.apache.ignite</groupId>
      <artifactId>ignite-spring</artifactId>
      <version>2.18.0</version>
    </dependency>
  </dependencies>
</project>
