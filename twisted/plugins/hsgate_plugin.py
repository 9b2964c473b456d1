from twisted.application.service import ServiceMaker

hsgate = ServiceMaker("hsgate", "hsgate.tap", "A durable, off-peak proxy in front of Hindsight.", "hsgate")
