<!-- One node of Apache Ignite. tools/ignite/node sets the properties. -->
<beans xmlns="http://www.springframework.org/schema/beans" xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
       xsi:schemaLocation="http://www.springframework.org/schema/beans http://www.springframework.org/schema/beans/spring-beans.xsd">
  <bean class="org.springframework.beans.factory.config.PropertyPlaceholderConfigurer"/>
  <bean class="org.apache.ignite.configuration.IgniteConfiguration">
    <property name="localHost" value="${host}"/>
    <property name="workDirectory" value="${work}"/>
    <property name="failureDetectionTimeout" value="${detection:10000}"/>
    <property name="authenticationEnabled" value="${secure:false}"/>
    <property name="connectorConfiguration"><null/></property>
    <property name="clientConnectorConfiguration">
      <bean class="org.apache.ignite.configuration.ClientConnectorConfiguration">
        <property name="host" value="${host}"/>
        <property name="port" value="${port}"/>
        <property name="portRange" value="0"/>
        <property name="sslEnabled" value="${secure:false}"/>
        <property name="sslClientAuth" value="true"/>
        <property name="useIgniteSslContextFactory" value="false"/>
        <property name="sslContextFactory">
          <bean class="org.apache.ignite.ssl.SslContextFactory">
            <property name="keyStoreFilePath" value="${work}/keys.p12"/>
            <property name="keyStorePassword" value="${keys.password:}"/>
            <property name="trustStoreFilePath" value="${work}/keys.p12"/>
            <property name="trustStorePassword" value="${keys.password:}"/>
          </bean>
        </property>
      </bean>
    </property>
    <property name="discoverySpi">
      <bean class="org.apache.ignite.spi.discovery.tcp.TcpDiscoverySpi">
        <property name="localPort" value="#{${port} + 1}"/>
        <property name="localPortRange" value="0"/>
        <property name="ipFinder">
          <bean class="org.apache.ignite.spi.discovery.tcp.ipfinder.vm.TcpDiscoveryVmIpFinder">
            <property name="addresses" value="#{'${peers}'.split(',')}"/>
          </bean>
        </property>
      </bean>
    </property>
    <property name="communicationSpi">
      <bean class="org.apache.ignite.spi.communication.tcp.TcpCommunicationSpi">
        <property name="localPort" value="#{${port} + 2}"/>
        <property name="localPortRange" value="0"/>
      </bean>
    </property>
    <property name="dataStorageConfiguration">
      <bean class="org.apache.ignite.configuration.DataStorageConfiguration">
        <property name="walSegmentSize" value="#{4 * 1024 * 1024}"/>
        <property name="defaultDataRegionConfiguration">
          <bean class="org.apache.ignite.configuration.DataRegionConfiguration">
            <!-- Ignite has logins only where it keeps its data on disk. -->
            <property name="persistenceEnabled" value="${secure:false}"/>
          </bean>
        </property>
      </bean>
    </property>
  </bean>
</beans>
